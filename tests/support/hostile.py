"""Small inputs that are costly to work on, or broken: schemas, grammars, images and PDFs."""

import base64
import io
import struct
import zlib

from PIL import Image

NULL = {"type": "null"}
# Each token costs more than the one before, whatever the model writes.
AMBIGUOUS_GRAMMAR = 'root ::= x end\nx ::= x x | x x x | x x x x | "a"\nend ::= "a" end'


def reference(number):
    return {"$ref": f"#/$defs/d{number}"}


def linked(links, link, last=NULL):
    """Flat JSON, in which `link` makes each definition from a reference to the next."""
    parts = {f"d{n}": link(reference(n + 1)) for n in range(links)}
    return {"$defs": parts | {f"d{links}": last}, **reference(0)}


def chain(links):
    return linked(links, lambda following: {"type": "array", "items": following})


def doubling(links, keyword="allOf"):
    return linked(links, lambda following: {keyword: [following, following]})


def many_fields(fields, alternatives=1):
    return {
        "type": "object",
        "$defs": {"d0": {"type": "integer"}},
        "properties": {f"p{n:04}": reference(0) | {"description": str(n)} for n in range(fields)},
        "anyOf": [{"required": [f"p{n:04}"]} for n in range(alternatives)],
    }


def tool(parameters, name="f"):
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


def encoded(data):
    return base64.b64encode(data).decode()


def image_part(data):
    return {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{encoded(data)}"}}


def file_part(data):
    return {"type": "file", "file": {"filename": "plan.pdf", "file_data": encoded(data)}}


def _chunk(kind, data):
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))


def blank_png(width, height, shade=0, is_clear=True, empty_chunks=0):
    """One bit a pixel, which compresses a thousandfold."""
    chunks = [
        _chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, 1, 3, 0, 0, 0)),
        _chunk(b"PLTE", bytes([shade, 9, 9])),
        _chunk(b"tRNS", b"\0") if is_clear else b"",
        _chunk(b"IDAT", b"") * empty_chunks,
        _chunk(b"IDAT", zlib.compress(bytes(height * (1 + (width + 7) // 8)))),
        _chunk(b"IEND", b""),
    ]
    return b"\x89PNG\r\n\x1a\n" + b"".join(chunks)


def saved(image, kind, **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def jpeg_of_many_scans(side, scans):
    """A decoder goes over the whole image for each scan, and an empty one has a few bytes."""
    data = saved(Image.new("L", (side, side)), "JPEG", progressive=True)
    last_scan = data[data.rindex(b"\xff\xda") : -2]
    return data[:-2] + last_scan * scans + data[-2:]


def _stream(data, more=b""):
    packed = zlib.compress(data, 9)
    return b"<<%s/Length %d/Filter/FlateDecode>>\nstream\n%s\nendstream" % (
        more,
        len(packed),
        packed,
    )


def pdf(text="Plan", pages=1, lines=0, nested_forms=0):
    """Every page has the text and the lines. Each form draws the next one ten times."""
    font = b"/Font<</F1<</Type/Font/Subtype/Type1/BaseFont/Helvetica>>>>"
    drawing = b"BT /F1 9 Tf (%s) Tj ET\n" % text.encode() + b"0 0 m 9 9 l S\n" * lines
    first_form = 5 + pages

    def resources(form):
        following = b"/XObject<</X %d 0 R>>" % (first_form + form) if form < nested_forms else b""
        return b"<<%s%s>>" % (font, following)

    kids = b" ".join(b"%d 0 R" % (5 + n) for n in range(pages))
    objects = [
        b"<</Type/Catalog/Pages 2 0 R>>",
        b"<</Type/Pages/Count %d/Kids[%s]>>" % (pages, kids),
        _stream(drawing + b"/X Do\n" * min(1, nested_forms)),
        resources(0),
        *[b"<</Type/Page/Parent 2 0 R/MediaBox[0 0 99 99]/Contents 3 0 R/Resources 4 0 R>>"]
        * pages,
    ]
    for form in range(1, nested_forms + 1):
        head = b"/Type/XObject/Subtype/Form/BBox[0 0 9 9]/Resources" + resources(form)
        objects.append(_stream(drawing + b"/X Do\n" * 10 * (form < nested_forms), head))
    data, offsets = b"%PDF-1.4\n", []
    for number, body in enumerate(objects, 1):
        offsets.append(len(data))
        data += b"%d 0 obj\n%s\nendobj\n" % (number, body)
    count = len(objects) + 1
    table = b"xref\n0 %d\n0000000000 65535 f \n" % count
    table += b"".join(b"%010d 00000 n \n" % offset for offset in offsets)
    return (
        data
        + table
        + b"trailer<</Size %d/Root 1 0 R>>\nstartxref\n%d\n%%%%EOF" % (count, len(data))
    )
