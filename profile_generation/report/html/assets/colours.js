// Colours by the name of a CSS variable, in the current theme.
const css = (name) => getComputedStyle(document.documentElement).getPropertyValue(name).trim();
const channels = (hex) => [1, 3, 5].map((at) => parseInt(hex.slice(at, at + 2), 16));
const palettes = {};

// The style sheet's series, followed by as many more as are needed. Each is the farthest from those before it.
function seriesColour(index) {
  const palette = (palettes[css("--card")] ??= []);
  while (css(`--series-${palette.length}`)) palette.push(css(`--series-${palette.length}`));
  if (index < palette.length) return palette[index];
  const levels = [24, 48, 72, 96, 120, 144, 168, 192, 216];
  const brightness = ([r, g, b]) => 0.3 * r + 0.59 * g + 0.11 * b;
  const card = brightness(channels(css("--card")));
  const legible = levels
    .flatMap((r) => levels.flatMap((g) => levels.map((b) => [r, g, b])))
    .filter((each) => Math.abs(brightness(each) - card) > 85);
  const apart = (a, b) => 2 * (a[0] - b[0]) ** 2 + 4 * (a[1] - b[1]) ** 2 + (a[2] - b[2]) ** 2;
  while (palette.length <= index) {
    const taken = palette.map(channels);
    const room = legible.map((each) => Math.min(...taken.map((other) => apart(each, other))));
    const best = legible[room.indexOf(Math.max(...room))];
    palette.push(`#${best.map((level) => level.toString(16).padStart(2, "0")).join("")}`);
  }
  return palette[index];
}

// A copy in which each colour that names a CSS variable has its value.
function themed(value) {
  const known = {};
  const lookUp = (name) => (name.startsWith("--series-") ? seriesColour(Number(name.slice(9))) : css(name));
  const resolve = (name) => (name?.startsWith?.("--") ? (known[name] ??= lookUp(name)) : name);
  return JSON.parse(JSON.stringify(value), (key, item) =>
    key.endsWith("color") ? (Array.isArray(item) ? item.map(resolve) : resolve(item)) : item,
  );
}
