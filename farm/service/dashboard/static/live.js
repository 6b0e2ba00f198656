// Keeps a page current for as long as the server marks it as live.
const PAUSE_MS = 1000;
const PATIENCE_MS = 5000;
const main = document.querySelector("main");

// Changes only what differs, so that the focus, the selection and scroll positions stay where they are.
function patch(old, fresh) {
  if (old.isEqualNode(fresh)) return;
  if (old.nodeName !== fresh.nodeName || old.nodeType !== Node.ELEMENT_NODE) return old.replaceWith(fresh);
  for (const name of old.getAttributeNames()) if (!fresh.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of fresh.attributes) if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  let next = old.firstChild;
  for (const child of [...fresh.childNodes]) {
    // A row with an id keeps its element when new rows come before it.
    const same = child.id ? [...old.children].find((each) => each.id === child.id) : next && !next.id && next;
    if (!same) {
      old.insertBefore(child, next);
      continue;
    }
    while (next && next !== same) next = removed(next);
    next = same.nextSibling;
    patch(same, child);
  }
  while (next) next = removed(next);
}

function removed(node) {
  const next = node.nextSibling;
  node.remove();
  return next;
}

async function refresh() {
  const response = await fetch(location.href, { signal: AbortSignal.timeout(PATIENCE_MS) });
  if (response.status >= 500) throw new Error(response.statusText);
  if (!response.ok) return location.reload();
  patch(main, new DOMParser().parseFromString(await response.text(), "text/html").querySelector("main"));
}

async function follow() {
  while (main.hasAttribute("data-live")) {
    await new Promise((resume) => setTimeout(resume, PAUSE_MS));
    if (document.hidden) continue;
    document.getElementById("stale").hidden = await refresh().then(() => true, () => false);
  }
}

follow();
