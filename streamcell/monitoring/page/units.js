// The table of all units for one output.

import { addressOf, asked, link } from "./address.js";
import { badge, element, fill, row, write } from "./dom.js";
import { age, ageOf, driftOf, errorOf, number, plural, precise, qualityOf, spaced, toneOf } from "./words.js";

const MOST_ROWS = 1000;
const SORTS = { Quality: "quality", Age: "age", Error: "error", Drift: "drift" };

function headOf(name) {
  const head = element("th", "", SORTS[name] ? link(name, { ...asked(), sort: SORTS[name] }, "stay") : name);
  if (SORTS[name] && asked().sort === SORTS[name]) head.ariaSort = "descending";
  return head;
}

export function drawUnits(cards, flow, keyField, table, moment) {
  const card = cards.card("units", [table.step, table.output]);
  const { units, found, dropped } = table.counts;
  const heads = [keyField, "Value", "Quality", "Age", ...(table.target ? ["Error", "Hold-last", "Drift"] : []), "Reason"];
  fill(card.head, [element("tr", "", element("th", "", keyField), ...heads.slice(1).map(headOf))]);
  fill(card.list, table.rows.map((unit) => row(heads, [
    link(unit.key, { flow, unit: unit.key }),
    precise(unit.value, unit.deviation),
    qualityOf(unit, moment),
    age(ageOf(unit, moment)),
    ...(table.target ? [errorOf(unit), number(unit.hold_last_error, 3, true), driftOf(unit)] : []),
    unit.reason ?? [],
  ])));
  card.head.hidden = !table.rows.length;
  fill(card.states, Object.entries(table.states).filter(([, count]) => count).map(([state, count]) =>
    badge(`${number(count, 9)} ${spaced(state)}`, moment.isLive ? toneOf(state) : "")));
  const shown = table.rows.length < found ? `The first ${number(table.rows.length)} of ${number(found, 9)}.` : "";
  const none = units ? `No unit's name contains “${asked().search}”.` : "No unit has sent a record yet.";
  const lost = dropped ? ` ${plural(dropped, "silent unit")} had to make room for others.` : "";
  write(card, {
    title: table.target ? `${table.output} for ${table.target}` : table.output,
    subtitle: plural(units, "unit") + (table.target ? "; an error is the RMSE over a unit's latest lab results" : ""),
    note: (found ? shown : none) + lost,
  });
  card.more.hidden = !shown || table.rows.length >= MOST_ROWS;
  card.more.setAttribute("href", addressOf({ ...asked(), rows: Math.min(MOST_ROWS, 4 * table.rows.length) }));
}
