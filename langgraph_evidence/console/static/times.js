// The server writes times in UTC. This shows them in the reader's zone, and names the zone.

const DAY = { day: "numeric", month: "short", year: "numeric" };
const CLOCK = { hour: "2-digit", minute: "2-digit", hourCycle: "h23" };
const format = (parts) => new Intl.DateTimeFormat("en-GB", parts);
const FORMATS = {
  moment: format({ ...DAY, ...CLOCK, timeZoneName: "short" }),
  exact: format({ ...DAY, ...CLOCK, second: "2-digit", timeZoneName: "short" }),
  clock: format({ ...CLOCK, second: "2-digit" }),
  day: format(DAY),
};

export const exactly = (time) => FORMATS.exact.format(new Date(time));

export function showLocalTimes(root) {
  for (const element of root.querySelectorAll("time[datetime]")) {
    const time = new Date(element.dateTime);
    const chosen = FORMATS[element.dataset.show ?? "moment"];
    // A date without a time of day is in no zone, and a damaged row's time may be no time at all.
    if (!chosen || !element.dateTime.includes("T") || Number.isNaN(time.getTime())) continue;
    element.textContent = chosen.format(time);
    element.title = `${time.toISOString().slice(0, 19).replace("T", " ")} UTC`;
  }
  for (const element of root.querySelectorAll("[data-zone]")) {
    element.textContent = FORMATS.day.resolvedOptions().timeZone.replaceAll("_", " ");
  }
}
