// The table, the module tree and the chosen row. Users' names only ever become text nodes.
(() => {
  const PAGE = 100;
  const byId = (id) => document.getElementById(id);
  const { rows, groups, first, losses, curve } = JSON.parse(byId("data").textContent);
  rows.forEach((row, index) => {
    row.index = index;
    row.noise_floor = Number(row.noise_floor);
    for (const error of [row.local, row.accumulated]) error.sqnr = Number(error.sqnr);
    row.words = `${row.place} ${row.name} ${row.ops} ${row.by} ${row.status}`.toLowerCase();
    row.path = [...(row.method === "forward" ? [] : [`${row.method}()`]), ...row.module.split(".").filter(Boolean)];
  });

  const decibels = (sqnr) =>
    Number.isNaN(sqnr) ? "not compared" : sqnr === Infinity ? "exact" : sqnr === -Infinity ? "\u2212\u221e dB" : `${sqnr.toFixed(1)} dB`;
  const figure = (value) => (typeof value === "number" && !Number.isInteger(value) ? String(Number(value.toPrecision(6))) : String(value));
  const order = (a, b) => (a < b ? -1 : a > b ? 1 : Number.isNaN(a) - Number.isNaN(b));
  const margin = (row) => (row.status === "wrong" ? -Infinity : row.local.sqnr - row.noise_floor || Infinity);

  function element(tag, properties, ...children) {
    const made = Object.assign(document.createElement(tag), properties);
    made.append(...children);
    return made;
  }

  const columns = [
    { title: "#", of: (row) => row.index, number: true },
    { title: "Module", of: (row) => row.place },
    { title: "Operators", of: (row) => row.ops },
    { title: "By", of: (row) => row.by },
    { title: "Local", of: (row) => row.local.sqnr, show: decibels, number: true },
    { title: "Floor", of: (row) => row.noise_floor, show: decibels, number: true },
    { title: "Accumulated", of: (row) => row.accumulated.sqnr, show: decibels, number: true },
    ...[...new Set(rows.flatMap((row) => row.cores.map(({ core }) => core)))].map((name) => ({
      title: name,
      of: (row) => Number(row.cores.find(({ core }) => core === name)?.local_sqnr),
      show: decibels,
      number: true,
    })),
    { title: "Status", of: (row) => row.status },
  ];
  const view = { column: columns[0], direction: 1, limit: PAGE, path: [], chosen: null };
  const folded = groups.map(([index, place, size]) => ({ ...rows[index], place: size > 1 ? `${place} (worst of ${size})` : place }));

  function matches(row) {
    const terms = byId("filter").value.toLowerCase().split(/\s+/);
    return terms.every((term) => row.words.includes(term)) && !(byId("only-bad").checked && row.status === "ok");
  }

  function drawTable() {
    // A search must reach every row, and not only the worst of each group.
    const isNarrowed = byId("filter").value.trim() || view.path.length;
    const found = (byId("grouped").checked && !isNarrowed ? folded : rows)
      .filter((row) => matches(row) && view.path.every((part, depth) => row.path[depth] === part))
      .sort((a, b) => view.direction * order(view.column.of(a), view.column.of(b)));
    const lines = found.slice(0, view.limit).map((row) => {
      const cells = columns.map((c) => element("td", { className: c.number ? "number" : "" }, (c.show ?? String)(c.of(row))));
      return element("tr", { className: row.status, row: rows[row.index], onclick: () => choose(rows[row.index]) }, ...cells);
    });
    byId("rows").tBodies[0].replaceChildren(...lines);
    byId("more").hidden = found.length <= view.limit;
    byId("count").textContent = `${found.length} lines, of ${rows.length} rows`;
    for (const column of columns) {
      column.heading.ariaSort = column !== view.column ? "none" : view.direction > 0 ? "ascending" : "descending";
    }
    markChosen();
  }

  // The table is one stop for the Tab key; the arrow keys move inside it.
  function markChosen() {
    const lines = [...byId("rows").tBodies[0].rows];
    const stop = lines.find((line) => line.row === view.chosen) ?? lines[0];
    for (const line of lines) {
      line.ariaCurrent = line.row === view.chosen ? "true" : null;
      line.tabIndex = line === stop ? 0 : -1;
    }
  }

  function choose(row) {
    view.chosen = row;
    markChosen();
    const { local, detail } = row;
    byId("detail-name").textContent = `Row ${row.index}: ${row.place} (${row.status})`;
    byId("detail-name").className = row.status;
    byId("detail-facts").textContent = [
      row.source,
      `${row.name}: ${row.ops}; ${row.precision} [${row.shape.join(", ")}]; by ${row.by}; call ${row.call}`,
      [
        `local ${decibels(local.sqnr)}`,
        `floor ${decibels(row.noise_floor)}`,
        `accumulated ${decibels(row.accumulated.sqnr)}`,
        row.reference_sqnr !== null && `against the float model ${decibels(Number(row.reference_sqnr))}`,
        `largest error ${figure(local.max_abs)}${local.steps === null ? "" : ` (${local.steps} steps)`}`,
        `cosine ${figure(local.cosine)}`,
      ].filter(Boolean).join("; "),
    ].filter(Boolean).join("\n");
    byId("detail-plots").hidden = !detail;
    if (!detail) return;
    byId("channel-caption").textContent = `Largest error by channel (axis ${detail.channel_axis})`;
    const worst = detail.worst.map(({ index, reference, actual }) =>
      element("tr", {}, element("td", {}, `[${index.join(", ")}]`),
        ...[reference, actual].map((value) => element("td", { className: "number" }, figure(value)))));
    const none = element("tr", {}, element("td", { colSpan: 3 }, "No element differs."));
    byId("worst").tBodies[0].replaceChildren(...(worst.length ? worst : [none]));
    charts.detail(detail);
  }

  // Branches are made when they are opened, and those that lead to a fault start open.
  function branches(inside, path) {
    const children = Map.groupBy(inside.filter((row) => row.path.length > path.length), (row) => row.path[path.length]);
    const items = [...children].map(([name, own]) => ({
      name,
      own,
      sqnr: own.reduce((least, row) => (row.local.sqnr < least ? row.local.sqnr : least), Infinity),
      isWrong: own.some((row) => row.status === "wrong"),
    }));
    if (byId("worst-first").checked) items.sort((a, b) => b.isWrong - a.isWrong || order(a.sqnr, b.sqnr));
    return items.map((item) => branch(item, [...path, item.name], item === items.find((other) => other.isWrong)));
  }

  function branch({ name, own, sqnr, isWrong }, path, startsOpen) {
    const list = element("ul", {});
    const pick = element("button", { className: `name ${isWrong ? "wrong" : ""}`, type: "button" },
      element("span", {}, name), element("span", { className: "hint" }, decibels(sqnr)));
    pick.ariaPressed = String(path.join(".") === view.path.join("."));
    pick.onclick = () => {
      const wasPicked = pick.ariaPressed === "true";
      for (const other of byId("tree").querySelectorAll(".name")) other.ariaPressed = "false";
      pick.ariaPressed = String(!wasPicked);
      Object.assign(view, { path: wasPicked ? [] : path, limit: PAGE });
      drawTable();
    };
    const hasChildren = own.some((row) => row.path.length > path.length);
    const fold = element(hasChildren ? "button" : "span", { className: "fold" });
    const open = (isOpen) => {
      fold.ariaExpanded = String(isOpen);
      list.replaceChildren(...(isOpen ? branches(own, path) : []));
    };
    if (hasChildren) {
      Object.assign(fold, { ariaLabel: `Inside ${name}`, onclick: () => open(fold.ariaExpanded !== "true") });
      open(startsOpen);
    }
    return element("li", {}, element("div", {}, fold, pick), list);
  }

  function drawLists() {
    Object.assign(view, { path: [], limit: PAGE });
    byId("tree").replaceChildren(...branches(rows.filter(matches), []));
    drawTable();
  }

  function drawCharts() {
    const describe = (row) => [row.place, row.ops, `local ${decibels(row.local.sqnr)}`, `accumulated ${decibels(row.accumulated.sqnr)}`];
    charts.overview(rows, describe, choose);
    drawAccuracy(losses, curve);
    choose(view.chosen);
  }

  for (const column of columns) {
    const sort = () => {
      Object.assign(view, { column, direction: column === view.column ? -view.direction : 1 });
      drawTable();
    };
    column.heading = element("th", { scope: "col", className: column.number ? "number" : "" },
      element("button", { type: "button", onclick: sort }, column.title));
    byId("rows").tHead.rows[0].append(column.heading);
  }
  byId("rows").tBodies[0].onkeydown = (event) => {
    const line = event.target;
    const { firstChild, lastChild } = line.parentNode;
    const next = { ArrowDown: line.nextSibling, ArrowUp: line.previousSibling, Home: firstChild, End: lastChild, Enter: line }[event.key];
    if (!next) return;
    event.preventDefault();
    choose(next.row);
    next.focus();
  };
  document.onkeydown = (event) => {
    if (event.key !== "/" || event.target === byId("filter")) return;
    event.preventDefault();
    byId("filter").focus();
  };
  for (const id of ["filter", "only-bad", "grouped", "worst-first"]) byId(id).oninput = drawLists;
  byId("more").onclick = () => {
    view.limit += 5 * PAGE;
    drawTable();
  };
  const prefersDark = matchMedia("(prefers-color-scheme: dark)");
  prefersDark.onchange = drawCharts;
  byId("theme").onclick = () => {
    const { style } = document.documentElement;
    style.colorScheme = (style.colorScheme ? style.colorScheme === "dark" : prefersDark.matches) ? "light" : "dark";
    drawCharts();
  };

  byId("grouped").checked = rows.length > PAGE;
  view.chosen = rows[first] ?? rows.reduce((worst, row) => (margin(row) < margin(worst) ? row : worst));
  drawLists();
  drawCharts();
})();
