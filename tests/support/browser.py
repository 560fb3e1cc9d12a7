"""Pages in headless Chromium."""

import contextlib

DESKTOP = {"viewport": {"width": 1280, "height": 900}}
PHONE = {"viewport": {"width": 390, "height": 844}, "has_touch": True, "is_mobile": True}
_TEXT_FAULTS = """(selector) => [...document.querySelectorAll(selector)].flatMap((part) => {
  const frame = part.getBoundingClientRect(), boxes = [], faults = [];
  const walker = document.createTreeWalker(part, NodeFilter.SHOW_TEXT), range = document.createRange();
  while (walker.nextNode()) {
    const node = walker.currentNode, parent = node.parentElement;
    if (!node.data.trim() || parent.closest(".hoverlayer") || !parent.checkVisibility({ visibilityProperty: true })) continue;
    range.selectNode(node);
    for (const box of range.getClientRects()) if (box.width) boxes.push([node.data, box]);
  }
  const shared = (a, b, from, to) => Math.min(a[to], b[to]) - Math.max(a[from], b[from]);
  for (const [n, [text, a]] of boxes.entries()) {
    if (shared(a, frame, "left", "right") < a.width - 1 || shared(a, frame, "top", "bottom") < a.height - 1)
      faults.push(`${text} is cut off`);
    for (const [other, b] of boxes.slice(0, n))
      if (shared(a, b, "left", "right") > 1 && shared(a, b, "top", "bottom") > 1) faults.push(`${text} covers ${other}`);
  }
  return faults;
})"""


@contextlib.contextmanager
def opened(browser, path, **options):
    """Fails on any console error, and on any request but that for the page itself."""
    with browser.new_context(offline=True, **DESKTOP | options) as context:
        page, problems = context.new_page(), []
        page.set_default_timeout(240_000)
        page.on("console", lambda said: said.type in ("error", "warning") and problems.append(said.text))
        page.on("pageerror", problems.append)
        page.on(
            "request", lambda sent: sent.url.startswith((path.as_uri(), "blob:")) or problems.append(sent.url)
        )
        page.goto(path.as_uri())
        yield page
        assert problems == []


def drawn(page):
    """Waits until every chart shows the present selection."""
    page.wait_for_selector("body[aria-busy=false]")


def middle(page, selector):
    page.locator(selector).evaluate("(each) => each.scrollIntoView({ block: 'center', behavior: 'instant' })")
    box = page.locator(selector).bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


def click_on(page, selector):
    """Plotly's handles lie over its marks, and take a click only for the mark that they last showed."""
    place = middle(page, selector)
    page.mouse.move(*place)
    page.wait_for_selector(".hovertext")
    page.mouse.click(*place)
    page.wait_for_selector("#selection")
    drawn(page)


def text_faults(page, selector):
    """Each text that covers another, or leaves its part of the page, in the parts that `selector` names."""
    return page.evaluate(_TEXT_FAULTS, selector)
