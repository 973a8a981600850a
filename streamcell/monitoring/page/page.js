// Polls /view for what the address names, while the page is visible, and draws the answer.

import { addressOf, asked, go, link } from "./address.js";
import { Children, byId, fill, setBadge } from "./dom.js";
import { FlowSection } from "./flow.js";
import { addReading, latest, rate } from "./readings.js";
import { bytes, clock, plural } from "./words.js";

const POLL_MILLISECONDS = 1000;
const FRAME_MILLISECONDS = 400;
const MILLISECONDS_PER_UNIT = 0.3;
const LONGEST_POLL_MILLISECONDS = 3000;
const PATIENCE_MILLISECONDS = 8000;

const flows = new Children(byId("flows"));
let answer = null; // the last view, with the address that it was for and when it came
let request = null;
let pausedAt = null;
let isLost = false;

function statusOf(view, isLive) {
  if (pausedAt) return [`paused at ${clock(pausedAt).slice(-8)}`, ""];
  if (isLost) return [view ? `no answer since ${clock(view.now).slice(-8)}; trying again` : "no answer; trying again", "bad"];
  if (!isLive) return ["connecting", ""];
  const silent = view.unanswered ? [`${plural(view.unanswered, "worker")} did not answer, so units may be missing`] : [];
  const [problem] = [...view.stuck, ...view.unready, ...silent];
  return [problem ?? "live", view.stuck.length ? "bad" : problem ? "warn" : "good"];
}

function noticeOf(names, hasContent) {
  const { flow, unit } = asked();
  if (!hasContent) return isLost ? ["This view could not be loaded."] : [];
  if (flow && !names.includes(flow)) return [`There is no flow “${flow}”. `, link("Show all flows", {})];
  return unit && !flow ? ["An address with a unit must name its flow too."] : [];
}

function draw() {
  // The browser's clock may differ from the server's, so ages go on from the server's.
  const elapsed = answer ? Math.max(performance.now() - answer.came, Date.now() - answer.cameByClock) : Infinity;
  const isLive = !pausedAt && !isLost && elapsed < PATIENCE_MILLISECONDS;
  const view = answer?.view;
  setBadge(byId("status"), ...statusOf(view, isLive));
  if (!view) return;
  const { flow, unit, search = "", sort = "" } = asked();
  const hasContent = answer.flow === flow && answer.unit === unit;
  const shown = Object.entries(view.flows).filter(([name]) => (flow ?? name) === name);
  document.title = [unit, view.pipeline, "streamcell"].filter(Boolean).join(" · ");
  fill(byId("pipeline"), [view.pipeline]);
  const memory = latest("process_resident_memory_bytes");
  const busy = rate("process_cpu_seconds_total");
  const usage = [plural(latest("workers"), "worker"), busy >= 0 && `${Math.round(100 * busy)}% of a core`, memory && bytes(memory)];
  fill(byId("process"), [usage.filter(Boolean).join(" · ")]);
  fill(byId("notice"), noticeOf(Object.keys(view.flows), hasContent));
  byId("finder").hidden = !hasContent || !shown.some(([, own]) => own.tables.length);
  if (document.activeElement !== byId("search")) byId("search").value = search;
  if (byId("sort").value !== sort) byId("sort").value = sort;
  for (const [name, own] of shown) {
    flows.get(name, () => new FlowSection(name)).draw(own, { now: view.now + elapsed, isLive }, hasContent, !view.unanswered);
  }
  flows.sweep();
}

// Ranking a large fleet takes the flow's time, so it is asked for less often.
function pollMilliseconds() {
  const tables = Object.values(answer?.view.flows ?? {}).flatMap((flow) => flow.tables);
  const units = tables.reduce((sum, table) => sum + table.counts.units, 0);
  const usual = document.querySelector(".pictures") ? FRAME_MILLISECONDS : POLL_MILLISECONDS;
  return Math.min(LONGEST_POLL_MILLISECONDS, Math.max(usual, units * MILLISECONDS_PER_UNIT));
}

async function load() {
  request?.abort();
  const own = (request = new AbortController());
  const { flow, unit } = asked();
  try {
    // Built from the origin, because fetch refuses an address that holds a password.
    const address = new URL(`view${location.search}`, location.origin + location.pathname);
    const response = await fetch(address, { signal: AbortSignal.any([own.signal, AbortSignal.timeout(PATIENCE_MILLISECONDS)]) });
    const view = await response.json();
    addReading(view);
    answer = { view, flow, unit, came: performance.now(), cameByClock: Date.now() };
    isLost = false;
  } catch {
    if (own.signal.aborted) return;
    isLost = true;
  } finally {
    if (request === own) request = null;
  }
  draw();
}

// Another address is loaded even while the page is paused, or one unit's values would stand under another's name.
addEventListener("popstate", () => {
  draw();
  load();
});
document.addEventListener("visibilitychange", draw);
byId("search").oninput = byId("sort").onchange = () => {
  go(addressOf({ flow: asked().flow, search: byId("search").value, sort: byId("sort").value }), "stay");
};
byId("finder").onsubmit = (event) => event.preventDefault();
byId("pause").onclick = ({ target }) => {
  pausedAt = pausedAt ? null : (answer?.view.now ?? Date.now());
  target.textContent = pausedAt ? "Resume" : "Pause";
  target.setAttribute("aria-pressed", Boolean(pausedAt));
  if (pausedAt) request?.abort();
  else load();
  draw();
};
byId("zone").textContent = `Times are in this browser's zone, ${Intl.DateTimeFormat().resolvedOptions().timeZone}.`;

for (;;) {
  if (!document.hidden) await (pausedAt || request ? Promise.resolve().then(draw) : load()).catch(reportError);
  await new Promise((resume) => setTimeout(resume, pollMilliseconds()));
}
