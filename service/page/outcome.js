// Shows a diff's reply: the verdict, the outputs, and one chosen layer in the strip, the plot and the details.

let shownDiff; // The reply's `layers`, the names of the two `sides`, whether it `isOfTwin`, and the `chosen` layer's place

// In a quantised or half-precision twin, layer after layer changes much of its tensor, so the first to do so says little.
const isTwin = ({ layers, worst }) => worst.length > 0 && layers.filter((layer) => layer.own_count > layer.size / 10).length > 1;

function outputItem({ name, matched, agree, sqnr_db: ratio, rule }) {
  const figure = loses(ratio) ? `, at ${decibels(ratio)}` : "";
  return element("li", "", "Output ", element("code", "", name ?? matched), sentences(` ${agree ? "agrees" : "differs"}${figure}`, rule));
}

function outputsSentence({ agree, outputs }, tolerant) {
  const ratios = outputs.map((output) => output.sqnr_db).filter(loses);
  const figure = ratios.length ? `, with a signal-to-noise ratio of ${decibels(Math.min(...ratios))}${outputs.length > 1 ? " at worst" : ""}` : "";
  if (agree) return outputs.length > 0 && `The outputs agree${tolerant ? " within the tolerance" : ""}${figure}`;
  if (outputs.every((output) => output.agree)) return outputs.length > 0 && `The difference is only in inner layers${figure && `; the outputs pass${figure}`}`;
  return `The outputs differ${figure}`;
}

function diffVerdict(reply, worst, tolerant) {
  const { agree, first, layers } = reply;
  const matched = layers.filter((layer) => layer.matched != null).length;
  const [left, differing] = [layers.length - matched, layers.filter(isDifferent).length];
  const rest = left && `${counted(left, "layer")} ${left === 1 ? "has no match, and was" : "have no match, and were"} not compared`;
  const outputs = outputsSentence(reply, tolerant);
  const loss = worst && `The worst layer is ${shortName(worst)}, at ${decibels(worst.own_sqnr_db)} on its own`;
  if (isTwin(reply)) return sentences(outputs, reply.outputs.find((output) => output.rule)?.rule, loss, rest);
  if (agree && matched && !differing) {
    const subject = matched === 1 ? "The one layer that was compared agrees" : `All ${grouped(matched)} layers that were compared agree`;
    return sentences(`${subject}, ${tolerant ? "within the tolerance" : "bit for bit"}`, rest);
  }
  return sentences(
    first?.count && `The first difference is in ${shortName(first)}: ${howMany(first)}`, first?.rule, outputs, worst?.node !== first?.node && loss,
    differing && `In all, ${grouped(differing)} of ${counted(matched, "compared layer")} ${verb(differing, "differ")}`, rest);
}

function chooseLayer(place) {
  const { layers, chosen } = shownDiff;
  shownDiff.chosen = place;
  markInStrip(chosen, place);
  if (!byId("loss").hidden) markInPlot(layers[place], place);
  byId("details").replaceChildren(...layerDetails(layers[place], shownDiff));
}

// On a small screen, the details may be far below what was clicked.
function showLayer(place) {
  chooseLayer(place);
  const heading = byId("details").querySelector("h2");
  if (heading.getBoundingClientRect().bottom > innerHeight) heading.scrollIntoView({ block: "nearest" });
}

function showDiff(reply, sides, tolerant) {
  const { layers, first, outputs } = reply;
  const placeOf = new Map(layers.map((layer, place) => [layer.node, place]));
  const worst = reply.worst.map((node) => layers[placeOf.get(node)]);
  const isOfTwin = isTwin(reply);
  shownDiff = { layers, sides, isOfTwin, chosen: 0 };
  byId("outputs").hidden = outputs.length < 2 && !outputs[0]?.rule;
  byId("outputs").replaceChildren(...outputs.map(outputItem));
  byId("faults").hidden = isOfTwin;
  byId("strip").replaceChildren(...layers.map((layer) => layerCell(layer, layer.node === first?.node)));
  byId("legend").replaceChildren(...legendItems(layers));
  drawLoss(layers, worst);
  byId("diff").hidden = !layers.length;
  say("verdict", diffVerdict(reply, worst[0], tolerant), reply.agree ? "good" : "bad");
  if (layers.length) chooseLayer(placeOf.get((isOfTwin ? worst[0] : first)?.node) ?? 0);
}
