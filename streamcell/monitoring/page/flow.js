// A flow's section: its state and rates, then all its units or one of them, then its dead letters.

import { addressOf, asked, link } from "./address.js";
import { drawCamera } from "./camera.js";
import { Children, fill, setBadge, stamp, write } from "./dom.js";
import { sparkline } from "./plots.js";
import { latest, levels, rate, rates, slowestPercent } from "./readings.js";
import { drawModel, tableCard } from "./unit.js";
import { drawUnits } from "./units.js";
import { clock, number, plural } from "./words.js";

const CAMERA_FAULTS = ["frozen", "blocked", "blurred", "moved"];

export class FlowSection {
  constructor(name) {
    this.name = name;
    this.parts = stamp("flow");
    this.root = this.parts.root;
    this.cards = new Children(this.parts.cards);
    this.sparklines = [sparkline(this.parts.rates), sparkline(this.parts.lags)];
    this.parts.name.setAttribute("href", addressOf({ flow: name }));
  }

  // Without `hasContent`, the view answers another address than the page now has.
  draw(view, moment, hasContent, isWhole) {
    this.#drawHead(view, moment);
    if (view.has_failed) this.cards.card("failure", []);
    if (hasContent) {
      for (const table of view.tables) drawUnits(this.cards, this.name, view.key_field, table, moment);
      if (view.unit) this.#drawUnit(view, moment, isWhole);
      if (!asked().unit) this.#drawLetters(view.dead_letters);
    }
    this.cards.sweep();
  }

  destroy() {
    this.cards.sweep();
    for (const each of this.sparklines) each.destroy();
  }

  #drawHead(view, moment) {
    const { name, parts } = this;
    const tasks = latest("tasks", name);
    const [, ...state] = [
      [!moment.isLive, "state unknown", ""],
      [!latest("broker_connected", name), "cannot reach Kafka", "bad"],
      [!latest("ready", name), "starting", "warn"],
      [!tasks, view.is_finite ? "standing by or finished" : "standing by", ""],
      [latest("camera_connected", name) === 0, "camera down", "bad"],
      ...CAMERA_FAULTS.map((fault) => [latest("camera_state", name, fault) > 0, `camera ${fault}`, "bad"]),
      [true, tasks > 1 ? `running, ${plural(tasks, "task")}` : "running", "good"],
    ].find(([holds]) => holds);
    setBadge(parts.state, ...state);
    const perSecond = rate("records_in_total", name);
    write(parts, {
      name,
      rateName: perSecond < 1 ? "Records/min" : "Records/s",
      rate: number(perSecond < 1 ? 60 * perSecond : perSecond, 3),
      lag: number(latest("lag_records", name)),
      latency: slowestPercent(name),
      read: number(latest("records_in_total", name)),
      dead: number(latest("dead_letters_total", name)),
    });
    this.sparklines[0].show(rates("records_in_total", name));
    this.sparklines[1].show(levels("lag_records", name));
  }

  #drawUnit(view, moment, isWhole) {
    const { key, is_known, is_here, steps } = view.unit;
    if (view.key_field) {
      const head = this.cards.card("unit", [key], ({ back }) => back.setAttribute("href", addressOf({})));
      const isSure = isWhole && latest("ready", this.name);
      const search = link("Search for a part of its name", { flow: this.name, search: key });
      const unknown = isSure ? ["This unit is unknown here. ", search] : ["This unit has not been found, but not every worker is ready to answer."];
      const gone = ["This unit has expired or moved to another worker. These are the last values that it had here."];
      write(head, { title: `${view.key_field} ${key}` });
      fill(head.note, !is_known ? unknown : is_here ? [] : gone);
      if (!is_known) return;
    }
    for (const step of steps) {
      if ("frame" in step) drawCamera(this.cards, this.name, view, step, moment);
      else drawModel(this.cards, key, step, moment);
    }
  }

  #drawLetters(letters) {
    const rows = letters.toReversed().map(({ seen, time, place, id, reason }) => [clock(seen), clock(time), place ?? id, reason]);
    const heads = ["Set aside", "Record's time", "Record", "Reason"];
    if (rows.length) tableCard(this.cards, ["letters"], "Recent dead letters", "the newest first", heads, rows, "full");
  }
}
