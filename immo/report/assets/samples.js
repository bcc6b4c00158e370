// The episodes that PPO sampled, one step at a time.

function drawSamples() {
  offer($("run"), data.samples.map(({ run }) => [run, run]), address().get("run"));
  const { steps } = data.samples[$("run").selectedIndex];
  const options = steps.map(({ step, member }) => [String(step), `${step}: training ${member}`]);
  offer($("step"), options.reverse(), address().get("step"));
  const { problems } = steps.find(({ step }) => String(step) === $("step").value);
  $("rollouts").replaceChildren(...problems.flatMap((problem) => [
    statement(problem, problem.id, pictures(problem.pictures)),
    h("div", "rollouts", problem.rollouts.map(rollout)),
  ]));
}

function rollout(episode) {
  return h("div", `side ${episode.error === null ? "ink" : "failed"}`,
    h("h4", "", `Rollout ${episode.rollout}`, h("b", "", episode.reward)),
    episode.parts.map((part) => h("small", "part", part)),
    episode.turns.map((turn) => bubble(turn)),
    ending(episode));
}

if ($("samples")) {
  $("run").onchange = $("step").onchange = () => {
    go(addressWith("samples", { run: $("run").value || undefined, step: $("step").value }));
    drawSamples();
  };
  follow("samples", drawSamples);
}
