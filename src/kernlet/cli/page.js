// Pointing at a kernel marks it in both charts and in the table, and repeats its row below.
document.addEventListener("pointerover", (event) => {
  const number = event.target.closest("[data-kernel]")?.dataset.kernel;
  if (number === undefined) return;
  document.querySelectorAll(".chosen").forEach((part) => part.classList.remove("chosen"));
  document.querySelectorAll(`[data-kernel="${number}"]`).forEach((part) => part.classList.add("chosen"));
  const cells = [...document.querySelector("tr.chosen").cells].map((cell) => cell.textContent);
  const [time, share, , , reached, limit, name, nodes] = cells;
  document.getElementById("details").textContent =
    `${name}: ${time}, ${share} of the whole, at ${reached} of the ${limit} limit\n${nodes}`;
});
