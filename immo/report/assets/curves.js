// A chart shows its values under the pointer, or at the step that the arrow keys reach.

// A dot is easier to hit than the many points of a line, by this distance.
const PULL_OF_A_DOT = 3;

for (const figure of document.querySelectorAll(".chart")) {
  const [plot, cursor, reading] = ["svg", ".cursor", ".reading"].map((name) => figure.querySelector(name));
  const points = JSON.parse(figure.dataset.readings).flatMap(([name, style, dotted, own]) =>
    own.map(([x, , when, value]) => ({ name, style, dotted, x, when, value })));
  const places = [...new Set(points.map(({ x }) => x))].sort((a, b) => a - b);
  let at = places.at(-1);

  const read = (x) => {
    at = x;
    const here = points.filter((point) => point.x === x);
    reading.replaceChildren(...[...new Set(here.map(({ when }) => when))].flatMap((when) => [
      h("small", "", when),
      ...here.filter((point) => point.when === when).map(({ name, style, value }) =>
        h("p", style, h("span", "", name), " ", h("b", "", value))),
    ]));
    for (const end of ["x1", "x2"]) cursor.setAttribute(end, x);
    figure.dataset.side = x > plot.viewBox.baseVal.width / 2 ? "left" : "right";
  };

  plot.onpointermove = plot.onpointerdown = (event) => {
    const { x } = new DOMPoint(event.clientX, event.clientY).matrixTransform(plot.getScreenCTM().inverse());
    const distance = (point) => Math.abs(point.x - x) - (point.dotted ? PULL_OF_A_DOT : 0);
    read(points.reduce((best, point) => (distance(point) < distance(best) ? point : best)).x);
  };
  plot.onfocus = () => read(at);
  plot.onkeydown = (event) => {
    const step = { ArrowRight: 1, ArrowLeft: -1 }[event.key];
    if (!step || event.altKey || event.metaKey) return;
    event.preventDefault();
    read(places[places.indexOf(at) + step] ?? at);
  };
  plot.onblur = () => delete figure.dataset.side;
  // A finger leaves as soon as it is lifted.
  plot.onpointerleave = (event) => event.pointerType === "touch" || plot.onblur();
}
