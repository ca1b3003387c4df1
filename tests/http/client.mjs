// A client that knows only what /openapi.json says: node client.mjs URL TOKEN MODEL EVENTS
// It predicts events with ids and labels them, and learns as many rows directly.

import { randomUUID } from "node:crypto";
import { setTimeout as sleep } from "node:timers/promises";

const [url, token, model, count] = process.argv.slice(2);
const WORKERS = 8;
const ATTEMPTS = 2400;

const api = await (await fetch(`${url}/openapi.json`)).json();
const resolve = (item) =>
  item.$ref ? item.$ref.split("/").slice(1).reduce((found, name) => found[name], api) : item;
const { scheme } = api.components.securitySchemes[Object.keys(api.security[0])[0]];
let retries = 0;

function method(operationId) {
  const [template, { post }] = Object.entries(api.paths).find(
    ([, item]) => item.post?.operationId === operationId,
  );
  const parameters = post.parameters.map(resolve);
  const name = (place) => parameters.find((parameter) => parameter.in === place).name;
  const path = template.replace(`{${name("path")}}`, encodeURIComponent(model));
  const [[type, { schema }]] = Object.entries(post.requestBody.content);
  const { properties, required } = resolve(schema);

  return async (fields) => {
    const wrong = [
      ...Object.keys(fields).filter((field) => !(field in properties)),
      ...required.filter((field) => !(field in fields)),
    ];
    if (wrong.length) throw new Error(`${operationId} is described otherwise: ${wrong}`);
    const headers = {
      Authorization: `${scheme} ${token}`,
      "Content-Type": type,
      [name("header")]: randomUUID(),
    };
    for (let attempt = 0; attempt < ATTEMPTS; attempt++, retries++, await sleep(50)) {
      let response, body;
      try {
        response = await fetch(url + path, { method: "POST", headers, body: JSON.stringify(fields) });
        body = await response.json();
      } catch {
        continue; // no answer: the document says to send it again with the same key
      }
      if (response.ok) return body;
      if (![429, 503].includes(response.status)) throw new Error(JSON.stringify(body.error));
    }
    throw new Error("the daemon did not come back");
  };
}

const [predict, label, learn] = ["predict", "label", "learn"].map(method);
let next = 0;

async function work() {
  for (let id = next++; id < Number(count); id = next++) {
    const [x, y] = [{ amount: id % 50, at: new Date(id * 1e6) }, id % 50 > 24];
    await predict({ x, id });
    await label({ id, y });
    await learn({ x, y });
    if (id === Math.floor(count / 3)) console.log("under way");
  }
}

await Promise.all(Array.from({ length: WORKERS }, work));
console.log(JSON.stringify({ retries }));
