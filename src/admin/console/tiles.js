// The summary at the top of the page. Each function in TILES gives some of its tiles.

/** @import { Snapshot } from "./api.js" */
import { reach } from "./api.js";
import { byId, count, make, percent, setText, syncRows } from "./dom.js";
import { RECENT_SECONDS, REFUSAL_MARK, latencyMs, recent } from "./history.js";

/** @typedef {{title: string, value: string, detail: string, tone?: "good" | "bad"}} Tile */

/** @type {((snapshot: Snapshot) => Tile[])[]} */
const TILES = [traffic, breakers, adapting, stores, source];

/**
 * @param {Snapshot} snapshot
 * @returns {Tile[]}
 */
function traffic({ zones }) {
  const { all, refusedShare, localShare } = recent(Object.keys(zones));
  const marked = (refusedShare ?? 0) > REFUSAL_MARK;
  return [
    { title: "Checks a second", value: count(all), detail: `all zones, last ${RECENT_SECONDS} s` },
    {
      title: "Refused",
      value: percent(refusedShare),
      detail: `${marked ? "▲ above" : "within"} the ${percent(REFUSAL_MARK)} mark`,
      tone: marked ? "bad" : undefined,
    },
    { title: "Decided locally", value: percent(localShare), detail: "without waiting for Redis" },
  ];
}

const BREAKER_STATES = { closed: "Closed", open: "Open", half_open: "Probing" };

/**
 * @param {Snapshot} snapshot
 * @returns {Tile[]}
 */
function breakers(snapshot) {
  return Object.entries(snapshot.breakers).map(([name, { state, opened }]) => ({
    title: `Breaker ${name}`,
    value: BREAKER_STATES[state],
    detail: opened ? `opened ${opened === 1 ? "once" : `${count(opened)} times`}` : "never opened",
    tone: state === "closed" ? "good" : "bad",
  }));
}

/**
 * @param {Snapshot} snapshot
 * @returns {Tile[]}
 */
function adapting({ zones }) {
  return Object.entries(zones).flatMap(([name, { adapt, in_force }]) => {
    if (!adapt) return [];
    const lowered = adapt.share < 1;
    return {
      title: `Rate of ${name}`,
      value: lowered ? `${count(adapt.rate_per_second)}r/s` : `${in_force.rate}`,
      detail: `${lowered ? `▼ ${percent(adapt.share)} of ${in_force.rate}` : "whole"}, floor ${adapt.floor}`,
      tone: lowered ? "bad" : "good",
    };
  });
}

/**
 * @param {Snapshot} snapshot
 * @returns {Tile[]}
 */
function stores(snapshot) {
  return Object.entries(snapshot.stores).map(([name, { up, nodes }]) => {
    const ms = latencyMs(name);
    const facts = `${nodes} ${nodes === 1 ? "node" : "nodes"}${ms === null ? "" : `, answers in ${count(ms)} ms`}`;
    return {
      title: `Redis ${name}`,
      value: up ? "Up" : "Down",
      detail: up ? facts : "on_error decides",
      tone: up ? "good" : "bad",
    };
  });
}

/**
 * @param {Snapshot} snapshot
 * @returns {Tile[]}
 */
function source({ source }) {
  const title = "Live limits";
  if (!source) return [{ title, value: "Off", detail: "no rate_limit_source" }];
  if (!source.up) return [{ title, value: "Stale", detail: source.error ?? `${source.kind} is not read yet`, tone: "bad" }];
  const writes = source.writes ? `for ${reach(source.writes)}` : "read-only here";
  return [{ title, value: "Current", detail: `from ${source.kind}, ${writes}`, tone: "good" }];
}

/** @param {Snapshot} snapshot */
export function showTiles(snapshot) {
  syncRows(
    byId("tiles"),
    TILES.flatMap((tiles) => tiles(snapshot)).map((tile) => [tile.title, tile]),
    (title) => make("li", "card", make("span", "", title), make("strong", ""), make("span", "")),
    ({ children: [, value, detail] }, tile) => {
      setText(value, tile.value);
      setText(detail, tile.detail);
      value.className = tile.tone ?? "";
    },
  );
}
