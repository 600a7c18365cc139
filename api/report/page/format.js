// Numbers and names as people read them.

function scaled(number, units) {
  const rounded = Number(number.toPrecision(3));
  const power = Math.min(Math.max(Math.floor(Math.log10(rounded || 1) / 3), 0), units.length - 1);
  return `${Number((rounded / 1000 ** power).toPrecision(3))} ${units[power]}`.trim();
}

const asBytes = (number) => scaled(number, ["B", "kB", "MB", "GB", "TB"]);
const asCount = (number) => scaled(number, ["", "K", "M", "G", "T"]);
const asTime = (seconds) => scaled(seconds * 1e6, ["µs", "ms", "s"]);
const asInteger = (number) => number.toLocaleString("en");
const asPercent = (share) => `${Math.round(100 * share)}%`;
const asTile = (tile) => Object.entries(tile).map(([axis, extent]) => `${axis}=${extent}`).join(" ");
const counted = (count, one, several = `${one}s`) => `${asInteger(count)} ${count === 1 ? one : several}`;
const baseName = (path) => path.split(/[\\/]/).pop();

const sum = (items, part) => items.reduce((total, item) => total + part(item), 0);
const most = (items, part) => items.reduce((largest, item) => Math.max(largest, part(item) ?? 0), 0);
const range = (start, end) => Array.from({ length: Math.max(end - start, 0) }, (_, n) => start + n);
const clamp = (number, least, greatest) => Math.max(least, Math.min(number, greatest));
