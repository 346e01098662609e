"""What a model is given, for the things that real agents send."""

import base64
import io
import json
import shutil

import pytest
from PIL import Image

from support import scripted
from support.histories import READ, ROUTES, question, tools_for
from support.running import image, image_url, logprobs_of, user

every_route = pytest.mark.parametrize("route", ROUTES)
VARIABLES = "{{ mood }}/{{ reasoning_effort }}/{{ enable_thinking }}"


@pytest.fixture(scope="module")
def render(console, own_models, real_templates):
    """Under the template of Qwen 3.8, which refuses an effort that it does not know."""
    scripted.write(own_models / "qwen", f"[{VARIABLES}]" + real_templates["qwen3_8"])

    def render(route, body):
        answer = console.api("POST", "render", {"model": "qwen"} | body, route=route)
        return answer["prompt"], " ".join(answer["notes"])

    return render


def pdf(*pages):
    """A PDF with a line of text on each page."""
    import pypdf
    from pypdf.generic import DictionaryObject, NameObject, StreamObject

    def entries(**values):
        return DictionaryObject({NameObject(f"/{key}"): value for key, value in values.items()})

    font = entries(Type=NameObject("/Font"), Subtype=NameObject("/Type1"))
    font |= entries(BaseFont=NameObject("/Helvetica"))
    writer, file = pypdf.PdfWriter(), io.BytesIO()
    for text in pages:
        page, content = writer.add_blank_page(300, 100), StreamObject()
        content.set_data(f"BT /F 12 Tf 10 50 Td ({text}) Tj ET".encode())
        page.update(entries(Resources=entries(Font=entries(F=font))))
        page.replace_contents(content)
    writer.write(file)
    return "data:application/pdf;base64," + base64.b64encode(file.getvalue()).decode()


def file_part(route, url):
    is_image = url.startswith("data:image/")
    if route == "messages":
        media_type, _, data = url.removeprefix("data:").partition(";base64,")
        source = {"type": "base64", "media_type": media_type, "data": data}
        return {"type": "image" if is_image else "document", "source": source}
    if is_image:
        return {"type": "input_image" if route == "responses" else "image_url", "image_url": url}
    if route == "responses":
        return {"type": "input_file", "file_data": url}
    return {"type": "file", "file": {"file_data": url}}


def after_a_call(route, result):
    body = question(route, READ)
    if route == "responses":
        body["input"] += [
            {"type": "function_call", "call_id": "1", "name": "read", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "1", "output": result},
        ]
    elif route == "messages":
        use = {"type": "tool_use", "id": "1", "name": "read", "input": {}}
        heard = {"type": "tool_result", "tool_use_id": "1", "content": result}
        body["messages"] += [{"role": "assistant", "content": [use]}, *user([heard])]
    else:
        call = {"id": "1", "function": {"name": "read", "arguments": "{}"}}
        heard = {"role": "tool", "tool_call_id": "1", "content": result}
        body["messages"] += [{"role": "assistant", "tool_calls": [call]}, heard]
    return body


@every_route
def test_a_tools_file_never_ends_the_conversation(render, route):
    def told(url):
        return render(route, after_a_call(route, [file_part(route, url)]))

    prompt, notes = told(pdf("Page one.", "Page two."))
    assert "Page one.\n\nPage two.\n</tool_response>" in prompt and "document's text" in notes
    for url, words in (
        (pdf(""), "has no text"),
        ("data:application/pdf;base64,JVBERi0=", "damaged"),
        (image_url("red"), "An image was here"),
    ):
        prompt, notes = told(url)
        assert words in prompt and "told" in notes


def test_a_tools_image_in_the_users_next_turn_is_the_tools(console, render):
    body = after_a_call("chat/completions", "Read.")
    body["messages"] += user([image("red")])
    assert "An image was here" in render("chat/completions", body)[0]
    damaged = [file_part("chat/completions", "data:image/png;base64,aGVsbG8=")]
    console.chat("vision", after_a_call("chat/completions", damaged)["messages"], max_tokens=1)
    assert "is damaged" in console.last()["notes"][0]


def test_a_persons_unreadable_document_is_refused(console):
    response = console.post("text", user([file_part("chat/completions", pdf(""))]))
    assert response.json()["error"]["param"] == "messages[0].content[0]"
    assert "may be a scan" in response.json()["error"]["message"]


def test_a_transparent_image_is_seen_on_white(console):
    def seen(background, mode="RGBA", kind="PNG"):
        picture, file = Image.new("RGBA", (64, 64), background), io.BytesIO()
        picture.paste("black", (16, 16, 40, 48))
        picture.convert(mode).save(file, kind, lossless=True)
        url = f"data:image/{kind.lower()};base64," + base64.b64encode(file.getvalue()).decode()
        part = file_part("chat/completions", url)
        return logprobs_of(console.chat("vision", user([part]), max_tokens=1, logprobs=True))

    clear, white = (0, 0, 0, 0), pytest.approx(seen("white"), abs=1e-4)
    assert seen("black") != white
    assert [seen(clear), seen(clear, "LA"), seen(clear, "P"), seen(clear, kind="WEBP")] == [
        white
    ] * 4
    assert console.last()["notes"] == ["A transparent or 16-bit image was put on white, in 8 bits."]


def test_the_billing_line_costs_no_cached_tokens(console, render):
    for value in ("aaa", "bbb"):
        texts = [f"x-anthropic-billing-header: cc_version=2; cch={value};", "Be brief. " * 50]
        system = [{"type": "text", "text": text} for text in texts]
        body = question("messages", model="qwen", limit=1, system=system)
        console.http.post("/v1/messages", json=body)
    assert console.last()["cached_tokens"] > 500
    assert "billing line was left out" in console.last()["notes"][0]
    proxied = [{"role": "system", "content": "\n".join(texts)}, *user("FIX IT")]
    assert render("chat/completions", {"messages": proxied}) == render("messages", body)


def test_deferred_tools_wait_until_they_are_announced_or_used(render):
    def listed(prompt):
        return [
            json.loads(line)["function"]["name"] for line in prompt.split("\n") if line[:1] == "{"
        ]

    def deferred(route, *names):
        return [
            t | {"defer_loading": True}
            for t in tools_for(route, *(READ | {"name": n} for n in names))
        ]

    body = after_a_call("messages", [{"type": "tool_reference", "tool_name": "found"}])
    body["tools"] = deferred("messages", "added", "unused", "found", "read")
    body["tools"] += tools_for("messages", READ | {"name": "plain"}, READ | {"name": "gone"})
    inline = {"type": "tool_definition", "definition": {"name": "new", "input_schema": {}}}
    changes = [
        {"type": "tool_addition", "tool": {"type": "tool_reference", "name": "added"}},
        {"type": "tool_addition", "tool": inline},
        {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "gone"}},
    ]
    body["messages"].append({"role": "system", "content": changes})
    prompt, notes = render("messages", body)
    assert sorted(listed(prompt)) == ["added", "found", "new", "plain", "read"]
    assert "The tool found is now available." in prompt and "announced: 1." in notes

    body = question("responses") | {"tools": deferred("responses", "unused", "found")}
    body["tools"].append({"type": "tool_search", "execution": "client"})
    assert listed(render("responses", body)[0]) == ["tool_search"]
    body["input"] += [
        {"type": "tool_search_call", "call_id": "1", "arguments": {"query": "f"}},
        {"type": "tool_search_output", "call_id": "1", "tools": deferred("responses", "found")},
    ]
    assert listed(render("responses", body)[0]) == ["tool_search", "found"]


@every_route
def test_template_variables_come_from_the_request_and_then_the_settings(console, render, route):
    def variables(**fields):
        return render(route, question(route, **fields))[0].partition("]")[0][1:]

    def effort(level):
        if route == "messages":
            return {"thinking": {"type": "adaptive"}, "output_config": {"effort": level}}
        return (
            {"reasoning": {"effort": level}}
            if route == "responses"
            else {"reasoning_effort": level}
        )

    console.set("qwen", template_variables={})
    assert variables() == "//"
    assert variables(**effort("low")) == "/low/True"
    assert variables(**effort("high")) == "/xhigh/True"
    console.set("qwen", template_variables={"mood": "calm", "reasoning_effort": "medium"})
    assert variables() == "calm/medium/"
    assert variables(**effort("low")) == "calm/low/True"
    assert variables(chat_template_kwargs={"mood": [1], "enable_thinking": True}) == "[1"
    console.set("qwen", template_variables={})


def test_a_variable_that_would_replace_the_template_is_refused(console):
    response = console.post("text", chat_template_kwargs={"chat_template": "{{ 1 }}"})
    assert response.json()["error"]["param"] == "chat_template_kwargs"
    assert response.headers["x-request-id"] == str(console.last()["id"])
    refused = console.patch("text", template_variables={"tools": []})
    assert refused.json()["error"]["field"] == "template_variables"


def test_rendering_names_what_is_wrong_and_logs_nothing(console, render):
    console.chat("text")
    before = console.last()["id"]
    render("responses", question("responses"))
    for route, body, field in (
        ("embeddings", {}, "route"),
        ("messages", {"model": "qwen"}, "messages"),
        ("chat/completions", console.body("text", "break the template"), "messages"),
    ):
        response = console.http.post("/api/render", params={"route": route}, json=body)
        assert (response.status_code, response.json()["error"]["field"]) == (400, field)
    assert console.last()["id"] == before


def test_the_preview_is_what_the_person_or_tool_last_said(console, render):
    reminder = {"type": "text", "text": "<system-reminder>\nBe good.\n</system-reminder>"}
    body = after_a_call("messages", "The file  says\nhello.") | {"model": "qwen", "max_tokens": 1}
    body["messages"][-1]["content"].append(reminder)
    body["messages"].append({"role": "system", "content": "12 tokens are left."})
    console.http.post("/v1/messages", json=body)
    assert console.last()["preview"] == "The file says hello."
    console.chat("qwen", user([reminder, {"type": "text", "text": "Fix it."}]), max_tokens=1)
    assert console.last()["preview"] == "Fix it."


def test_a_checkpoint_that_samples_and_names_no_temperature_has_one(console, own_models, tiny):
    shutil.copytree(tiny / "text", own_models / "sampler")
    (own_models / "sampler/generation_config.json").write_text('{"do_sample": true, "top_k": 20}')
    console.chat("sampler")
    assert console.last()["parameters"].items() >= {"temperature": 1.0, "top_k": 20}.items()
    console.do("unload", "sampler")
