// Figures as text. `baton status` writes them the same way.

const number = (value, digits = 15) => value.toLocaleString("en-US", { maximumSignificantDigits: digits });
const count = (value, noun) => `${number(value)} ${noun}${value === 1 ? "" : "s"}`;
const percent = (share) => (share === null ? "-" : `${Math.round(100 * share)}%`);
const duration = (seconds) => (seconds < 1 ? `${number(seconds * 1000, 3)} ms` : `${number(seconds, 3)} s`);
const mebibytes = (bytes) =>
  bytes < 2 ** 30 ? `${(bytes / 2 ** 20).toFixed(1)} MiB` : `${(bytes / 2 ** 30).toFixed(1)} GiB`;

// In the reader's time zone, and with the day unless that is today.
function clock(seconds) {
  const date = new Date(seconds * 1000), time = date.toLocaleTimeString("en-GB");
  if (date.toDateString() === new Date().toDateString()) return time;
  return `${date.toLocaleDateString("en-GB", { day: "numeric", month: "short" })} ${time}`;
}
