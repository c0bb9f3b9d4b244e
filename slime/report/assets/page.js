"use strict";
// The page is whole without this script. It adds values on hover, and follows a run that goes on.

function element(tag, className, text = "") {
  return Object.assign(document.createElement(tag), { className, textContent: text });
}

function addHover(plot) {
  const { lines, rows } = JSON.parse(plot.dataset.hover);
  const cursor = element("div", "cursor");
  const tip = element("div", "tip");
  let shown = rows.length - 1;

  function show(index) {
    shown = Math.max(0, Math.min(rows.length - 1, index));
    const [share, title, ...values] = rows[shown];
    tip.replaceChildren(element("b", "", title));
    lines.forEach(([label, colour], line) => {
      if (!values[line]) return;
      const row = tip.appendChild(element("p", ""));
      row.append(element("i", colour), element("span", "", label), element("b", "", values[line]));
    });
    plot.append(cursor, tip);
    const x = share * plot.clientWidth;
    const { left, top } = plot.getBoundingClientRect();
    const rightmost = document.documentElement.clientWidth - left - tip.offsetWidth - 4;
    cursor.style.left = `${x}px`;
    // Above the curve, as far as the window allows.
    tip.style.left = `${Math.max(4 - left, Math.min(rightmost, x - tip.offsetWidth / 2))}px`;
    tip.style.top = `${Math.max(4 - top, -4 - tip.offsetHeight)}px`;
  }

  function showNearest(event) {
    const share = (event.clientX - plot.getBoundingClientRect().left) / plot.clientWidth;
    const distances = rows.map(([own]) => Math.abs(own - share));
    show(distances.indexOf(Math.min(...distances)));
  }

  function hide() {
    cursor.remove();
    tip.remove();
  }

  plot.addEventListener("pointermove", showNearest);
  plot.addEventListener("pointerdown", showNearest);
  plot.addEventListener("pointerleave", (event) => event.pointerType === "touch" || hide());
  plot.addEventListener("focus", () => show(shown));
  plot.addEventListener("blur", hide);
  plot.addEventListener("keydown", (event) => {
    const step = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    if (step) show(shown + step);
  });
}

function follow(state) {
  if (Date.now() / 1000 > Number(state.dataset.silentAt)) {
    state.className = "pill silent";
    state.textContent = state.dataset.silentText;
  }
  // The history entry outlives a reload, and so can remember what was unfolded.
  const folds = [...document.querySelectorAll("details")];
  setInterval(() => {
    if (document.hidden || document.querySelector(".tip") || !getSelection().isCollapsed) return;
    history.replaceState(Object.fromEntries(folds.map((fold) => [fold.id, fold.open])), "");
    location.reload();
  }, 15000);
}

document.querySelectorAll(".plot").forEach(addHover);
for (const fold of document.querySelectorAll("details")) fold.open = history.state?.[fold.id] ?? fold.open;
document.querySelectorAll("#state.running").forEach(follow);
