// Turns the node's counters into rates, by remembering its recent snapshots.

/** @import { Snapshot, Zone } from "./api.js" */

/**
 * @typedef {object} Traffic requests a second, between two snapshots
 * @property {number} passed
 * @property {number} refused
 * @property {number} dry those that a dry run would have refused
 * @property {number} local
 */

export const CHART_SECONDS = 60;
/** Figures are averages over this long, so that they can be read. */
export const RECENT_SECONDS = 10;
/** A larger share of refusals is marked. */
export const REFUSAL_MARK = 0.05;

/** @type {Snapshot[]} */
let snapshots = [];

/** @param {Snapshot} snapshot */
export function record(snapshot) {
  const kept = (/** @type {Snapshot} */ old) =>
    old.node === snapshot.node &&
    old.clock_ms < snapshot.clock_ms &&
    old.clock_ms >= snapshot.clock_ms - (CHART_SECONDS + 1) * 1000;
  snapshots = [...snapshots.filter(kept), snapshot];
}

/** The two snapshots that the recent figures lie between. */
function recentSpan() {
  const last = snapshots[snapshots.length - 1];
  return [snapshots.find((old) => old.clock_ms >= last.clock_ms - RECENT_SECONDS * 1000) ?? last, last];
}

/** @param {Zone} zone */
function totals({ requests, decisions }) {
  return {
    passed: requests.passed + requests.delayed + requests.delayed_dry_run,
    refused: requests.rejected,
    dry: requests.rejected_dry_run,
    local: decisions.local,
  };
}

/**
 * @param {Snapshot} from
 * @param {Snapshot} to
 * @param {string[]} names the zones to add up
 * @returns {Traffic}
 */
function between(from, to, names) {
  const traffic = { passed: 0, refused: 0, dry: 0, local: 0 };
  const seconds = (to.clock_ms - from.clock_ms) / 1000;
  for (const name of names.filter((name) => seconds > 0 && Object.hasOwn(from.zones, name) && Object.hasOwn(to.zones, name))) {
    const [before, after] = [totals(from.zones[name]), totals(to.zones[name])];
    for (const field of /** @type {(keyof Traffic)[]} */ (Object.keys(traffic))) {
      // A counter starts again when nginx does.
      traffic[field] += Math.max(0, after[field] - before[field]) / seconds;
    }
  }
  return traffic;
}

/** @param {string[]} names */
export function recent(names) {
  const [from, to] = recentSpan();
  const traffic = between(from, to, names);
  const all = traffic.passed + traffic.refused + traffic.dry;
  const share = (/** @type {number} */ part) => (all > 0 ? Math.min(1, part / all) : null);
  return { ...traffic, all, refusedShare: share(traffic.refused), dryShare: share(traffic.dry), localShare: share(traffic.local) };
}

/**
 * A zone's traffic in each interval, which is given in seconds before the last snapshot.
 * @param {string} name
 * @returns {(Traffic & {from: number, to: number})[]}
 */
export function series(name) {
  const age = (/** @type {Snapshot} */ old) => (snapshots[snapshots.length - 1].clock_ms - old.clock_ms) / 1000;
  return snapshots.slice(1).map((to, at) => ({
    ...between(snapshots[at], to, [name]),
    from: age(snapshots[at]),
    to: age(to),
  }));
}

/**
 * A store's mean time to answer, if it was asked lately.
 * @param {string} name
 */
export function latencyMs(name) {
  const [from, to] = recentSpan().map((snapshot) => snapshot.stores[name]);
  const batches = to.batches - (from?.batches ?? to.batches);
  return batches > 0 ? (1000 * (to.latency_seconds - from.latency_seconds)) / batches : null;
}
