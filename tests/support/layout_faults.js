// What a person would find wrong with the page as it is drawn, each as a line of text.
() => {
  // Pixels by which the box of a line may exceed its letters.
  const SLACK = 2;
  const PROGRAMMERS_WORD = /\b(null|undefined|NaN)\b|\bNone\b(?! [a-z])/;
  const isPhone = innerWidth <= 600;
  const faults = new Set();
  const report = (fault, element) => faults.add(`${fault}: ${element.outerHTML.slice(0, 110)}`);

  function* ancestors(element) {
    for (let one = element; one; one = one.parentElement) yield one;
  }

  function isShown(element) {
    return element.checkVisibility() && !element.closest(".unseen, .skip, option, textarea");
  }

  // An ellipsis may shorten a preview. It may shorten a name only where a pointer can ask for the rest.
  function mayBeShortened(element) {
    const previews = ".preview, .message:not([open]) > summary:has(.sub)";
    return element.closest(isPhone ? previews : `${previews}, .clip, .name[title]`);
  }

  // The lines of a text that can be seen, without those that are scrolled out of their box.
  function linesOf(node) {
    const range = new Range();
    range.selectNodeContents(node);
    const clips = [...ancestors(node.parentElement)]
      .filter((one) => getComputedStyle(one).overflowY !== "visible")
      .map((one) => one.getBoundingClientRect());
    const isInside = (line) => clips.every((clip) => line.top >= clip.top - SLACK && line.bottom <= clip.bottom + SLACK);
    return [...range.getClientRects()].filter((line) => line.width > 0 && isInside(line));
  }

  function checkBounds(element, boxes) {
    for (const holder of ancestors(element)) {
      if (["inline", "contents"].includes(getComputedStyle(holder).display)) continue;
      const { left, right } = holder.getBoundingClientRect();
      if (boxes.some((box) => box.left < left - SLACK || box.right > right + SLACK)) {
        return report("sticks out or is cut off", element);
      }
    }
  }

  function checkLegibility(node, lines) {
    const text = node.data.trim();
    const isNumber = /^[\d,.]+%?$/.test(text);
    const count = new Set(lines.map((line) => line.top)).size;
    const widest = Math.max(...lines.map((line) => line.width));
    if (isNumber && count > 1) report("a number is broken", node.parentElement);
    if (count > 2 && widest < 60) report("squeezed", node.parentElement);
  }

  function checkOverlaps(lines) {
    lines.sort((one, other) => one.box.top - other.box.top);
    lines.forEach(({ box, element }, index) => {
      for (const other of lines.slice(index + 1)) {
        if (other.box.top > box.bottom - box.height / 2) break;
        const shared = Math.min(box.right, other.box.right) - Math.max(box.left, other.box.left);
        if (shared > SLACK) report("overlaps", element);
      }
    });
  }

  if (document.documentElement.scrollWidth > innerWidth) faults.add("the page scrolls sideways");
  const drawn = [];
  const texts = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT);
  while (texts.nextNode()) {
    const node = texts.currentNode;
    const element = node.parentElement;
    if (!node.data.trim()) continue;
    if (!element.closest("pre") && PROGRAMMERS_WORD.test(node.data)) report("a programmer's word", element);
    if (!isShown(element) || mayBeShortened(element)) continue;
    // A space may hang over the end of a line of preformatted text.
    if (element.closest("pre")) continue;
    const lines = linesOf(node);
    checkBounds(element, lines);
    checkLegibility(node, lines);
    const floats = [...ancestors(element)].some((one) => ["sticky", "fixed"].includes(getComputedStyle(one).position));
    if (!floats) drawn.push(...lines.map((box) => ({ box, element })));
  }
  checkOverlaps(drawn);
  for (const element of document.querySelectorAll("button, input, select, textarea, pre, img, meter, canvas")) {
    if (isShown(element)) checkBounds(element, [element.getBoundingClientRect()]);
  }
  for (const entry of document.querySelectorAll(".u-series")) {
    const ending = getComputedStyle(entry.querySelector("th"), "::after").content;
    if (isShown(entry) && /(:|--)"?$/.test(entry.innerText.trim() + ending.replace("none", ""))) report("a legend has no value", entry);
  }
  return [...faults];
}
