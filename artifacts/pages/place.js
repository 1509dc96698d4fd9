// Keeps the reader's place in each entry of the browser's history, for Back and for a reload.

const kept = new Map();
history.scrollRestoration = "manual";

// The parts are put back in the order in which they were named.
const keep = (name, read, restore) => kept.set(name, { read, restore });
const keepScroll = (name, element) => keep(name, () => [element.scrollLeft, element.scrollTop], (place) => element.scrollTo(...place));

function savePlace() {
  const parts = Object.fromEntries([...kept].map(([name, { read }]) => [name, read()]));
  history.replaceState({ parts, top: scrollY }, "");
}

function restorePlace({ parts, top }) {
  for (const [name, { restore }] of kept) if (name in parts) restore(parts[name]);
  scrollTo(0, top);
}

// Calls `follow` for every step, also for a link to where the page already is.
function navigateWith(follow) {
  let timer = null;

  function saveSoon() {
    clearTimeout(timer);
    timer = setTimeout(savePlace, 150);
  }

  function go(hash) {
    savePlace();
    if (hash !== location.hash) history.pushState(null, "", hash);
    follow(null);
    savePlace();
  }

  addEventListener("click", (event) => {
    const hash = event.target.closest("a[href^='#']")?.getAttribute("href");
    if (!hash || event.ctrlKey || event.metaKey || event.shiftKey) return savePlace();
    event.preventDefault();
    go(hash);
  });
  for (const name of ["scroll", "input", "keyup", "toggle"]) addEventListener(name, saveSoon, true);
  addEventListener("beforeunload", savePlace);
  addEventListener("popstate", () => (clearTimeout(timer), follow(history.state)));
  return go;
}
