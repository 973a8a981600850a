// The page's address says what is on show: flow, unit, search, sort, rows and chart.

import { element } from "./dom.js";

export const asked = () => Object.fromEntries(new URLSearchParams(location.search));

export function addressOf(parameters) {
  const text = new URLSearchParams(Object.entries(parameters).filter(([, value]) => value)).toString();
  return text ? `?${text}` : "./";
}

// With `how` "stay", following the link adds nothing to the browser's history and does not scroll.
export function link(text, parameters, how = "") {
  const made = element("a", "", text);
  made.setAttribute("href", addressOf(parameters));
  made.dataset.go = how;
  return made;
}

export function go(address, how = "") {
  history[how === "stay" ? "replaceState" : "pushState"](null, "", address);
  if (how !== "stay") scrollTo(0, 0);
  dispatchEvent(new PopStateEvent("popstate"));
}

addEventListener("click", (event) => {
  const anchor = event.target.closest("a[data-go]");
  if (!anchor || event.ctrlKey || event.metaKey || event.shiftKey) return;
  event.preventDefault();
  go(anchor.getAttribute("href"), anchor.dataset.go);
});
