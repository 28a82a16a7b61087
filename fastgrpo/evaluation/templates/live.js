// Reloads the page when its run has rewritten it, and puts the reader back in the same place.
// A page cannot read a local file. So it loads a hidden copy of itself, which tells it only when it was written.
const written = Number(document.body.dataset.written ?? 0); // 0 once the run has ended
const headings = [...document.querySelectorAll(":is(h1, h2, details)[id]")];
const boxes = [...document.querySelectorAll("pre, .scroll")];
const sections = [...document.querySelectorAll("details")];

function showAge() {
  const time = new Date(written * 1000).toLocaleString();
  const isSilent = Date.now() / 1000 - written > Number(document.body.dataset.patience);
  document.body.classList.toggle("silent", isSilent);
  document.getElementById("notice").textContent = isSilent
    ? `No news since ${time}. The run has stopped, unless a step or an evaluation is taking this long.`
    : `Running. This page updates itself, and last did at ${time}.`;
}

function lookForNews() {
  document.querySelector("iframe")?.remove();
  document.body.append(Object.assign(document.createElement("iframe"), { hidden: true, src: "?written" }));
}

function reloadIfNewer(message) {
  const isOurs = message.source === document.querySelector("iframe")?.contentWindow;
  if (!isOurs || message.data === written || !getSelection().isCollapsed) return; // or the reader could not copy text
  history.replaceState(currentPlace(), "");
  history.scrollRestoration = "manual";
  location.reload();
}

// The place is counted from a heading, because the sections above it grow.
function currentPlace() {
  const heading = headings.findLast((each) => each.offsetTop <= scrollY) ?? headings[0];
  return {
    heading: heading.id,
    below: scrollY - heading.offsetTop,
    opened: sections.filter((section) => section.open).map((section) => section.id),
    offsets: boxes.map((box) => [box.scrollLeft, box.scrollTop]),
  };
}

function restorePlace({ heading, below, opened, offsets }) {
  sections.forEach((section) => (section.open = opened.includes(section.id)));
  boxes.forEach((box, index) => box.scrollTo(...(offsets[index] ?? [0, 0])));
  scrollTo(0, (document.getElementById(heading)?.offsetTop ?? 0) + below);
  history.replaceState(null, "");
  setTimeout(() => (history.scrollRestoration = "auto"), 1000); // for the reader's own reloads, once this one is over
}

if (location.search === "?written") {
  parent.postMessage(written, "*");
} else {
  if (written) {
    showAge();
    addEventListener("message", reloadIfNewer);
    setInterval(showAge, 2000);
    setInterval(lookForNews, 2000);
  }
  if (history.state) restorePlace(history.state);
}
