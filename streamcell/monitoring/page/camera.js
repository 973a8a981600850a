// A step that reads pictures: the newest frame, the camera's state, and what was measured.

import { asked, link } from "./address.js";
import { element, setBadge, write } from "./dom.js";
import { latest, rate } from "./readings.js";
import { drawDoubts, drawSeries, tableCard } from "./unit.js";
import { age, ageOf, duration, isOld, number, qualityOf } from "./words.js";

function drawFrame(cards, names, step, newest, moment) {
  const card = cards.card("camera", names);
  const { frame } = step;
  const count = frame?.number == null ? "" : `frame ${number(frame.number, 12)}, `;
  const isFresh = newest && moment.isLive && !isOld(newest, moment);
  write(card, {
    title: step.type === "edges" ? "Camera and edges" : "Camera and tools",
    subtitle: frame ? `${count}${frame.width} × ${frame.height}, ${age(ageOf(newest ?? {}, moment))} old` : "waiting for a frame",
  });
  setBadge(card.state, frame ? `${isFresh ? "" : "was "}${frame.state}` : "", !isFresh ? "" : frame?.state === "good" ? "good" : "bad");
  card.edges.hidden = step.type !== "edges";
  card.edges.parentElement.classList.toggle("faded", !isFresh);
  for (const part of ["picture", "edges"]) {
    if (frame?.[part] && card[part].src !== frame[part]) card[part].src = frame[part];
  }
}

function connectionOf(flow, view) {
  return [
    ["Connection", latest("camera_connected", flow) ? "up" : view.tasks ? "down" : "not read here"],
    ["Frames received a second", number(rate("camera_frames_total", flow), 3)],
    ["Age of the newest frame", duration(latest("camera_frame_age_seconds", flow))],
    ["Dropped frames", number(latest("camera_dropped_frames_total", flow), 12)],
    ["Damaged frames", number(latest("camera_damaged_frames_total", flow), 12)],
    ["Reconnects", number(latest("camera_reconnects_total", flow), 12)],
  ];
}

export function drawCamera(cards, flow, view, step, pageMoment) {
  const names = [view.unit.key, step.name];
  const isCameraDown = latest("camera_connected", flow) === 0;
  // The last frame's readings say nothing of the line once the camera has gone.
  const moment = { ...pageMoment, isLive: pageMoment.isLive && !isCameraDown };
  const charted = step.outputs.find((output) => output.past) ?? step.outputs[0];
  drawFrame(cards, names, step, charted.newest, moment);
  const spelled = new Map(step.frame?.readings.map(([name, words]) => [name.replace(" ", "_"), words]));
  const rows = step.outputs.filter(({ newest }) => newest?.value !== null || newest.quality !== "good").map(({ output, newest }) => [
    output === charted.output ? element("strong", "", output) : link(output, { ...asked(), chart: output }, "stay"),
    spelled.get(output) ?? number(newest?.value),
    qualityOf(newest, moment),
    newest?.reason ?? [],
  ]);
  if (step.type === "measure") {
    tableCard(cards, [...names, "readings"], "Measurements", "choose one to chart it", ["Field", "Value", "Quality", "Reason"], rows, "whole");
  }
  if (step.is_first && latest("camera_frames_total", flow) !== undefined) {
    tableCard(cards, [...names, "connection"], "Connection", view.camera_problem ?? "", ["", ""], connectionOf(flow, view), "facts");
  }
  if (charted.past) drawDoubts(cards, names, charted.past);
  const words = step.type === "measure" ? spelled.get(charted.output) : undefined;
  drawSeries(cards, [...names, charted.output], charted.output, step.name, { ...charted, words }, moment);
}
