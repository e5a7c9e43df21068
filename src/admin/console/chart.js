// A zone's last minute, as stacked bars.

import { CHART_SECONDS, series } from "./history.js";

const LAYERS = /** @type {const} */ (["passed", "dry", "refused"]);
const GAP_SECONDS = 0.18;

/**
 * @param {string} tag
 * @param {Record<string, string>} attributes
 */
export function shape(tag, attributes) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  Object.entries(attributes).forEach(([name, value]) => element.setAttribute(name, value));
  return element;
}

/**
 * The least round number that is not below `peak`, and whose half is round too.
 * @param {number} peak
 */
function roundUp(peak) {
  const power = 10 ** Math.floor(Math.log10(Math.max(peak, 1)));
  return power * ([1, 2, 3, 4, 6, 8].find((step) => step * power >= peak) ?? 10);
}

/**
 * @param {SVGElement} svg
 * @param {string} zone
 * @param {number[]} gridLines as shares of the height
 * @returns {number} the requests a second at the top of the chart
 */
export function draw(svg, zone, gridLines) {
  const bars = series(zone);
  const top = roundUp(Math.max(0, ...bars.map((bar) => bar.passed + bar.dry + bar.refused)));
  const floors = bars.map(() => 1);
  const layers = LAYERS.map((layer) => {
    const boxes = bars.map((bar, at) => {
      const left = Math.max(0, CHART_SECONDS - bar.from + GAP_SECONDS);
      const height = bar[layer] / top;
      floors[at] -= height;
      return `M${left} ${floors[at]}H${Math.max(left, CHART_SECONDS - bar.to)}v${height}H${left}z`;
    });
    return shape("path", { class: layer, d: boxes.join("") });
  });
  const grid = gridLines.map((share) => `M0 ${1 - share}H${CHART_SECONDS}`).join("");
  svg.setAttribute("viewBox", `0 0 ${CHART_SECONDS} 1`);
  svg.setAttribute("preserveAspectRatio", "none");
  svg.replaceChildren(shape("path", { class: "grid", d: grid }), ...layers);
  return top;
}
