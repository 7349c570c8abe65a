// Refreshes the page in place, since a reload would drop the reader's focus and selection.

async function refresh() {
  const text = await (await fetch(location.href)).text();
  const fresh = new DOMParser().parseFromString(text, "text/html");
  if (!fresh.querySelector("main")) throw new Error("not a page of the dashboard");
  if (!getSelection().isCollapsed) return;

  const main = document.querySelector("main");
  const target = document.activeElement.getAttribute("href");
  const alike = () => [...main.querySelectorAll("a")].filter((a) => a.getAttribute("href") === target);
  const position = alike().indexOf(document.activeElement);
  main.replaceChildren(...fresh.querySelector("main").childNodes);
  document.title = fresh.title;
  if (position >= 0) (alike()[position] ?? alike().at(-1))?.focus({ preventScroll: true });
}

while (true) {
  await new Promise((resolve) => setTimeout(resolve, 5000));
  const answered = await refresh().then(() => true, () => false);
  document.getElementById("stale").hidden = answered;
}
