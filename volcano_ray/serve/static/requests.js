// Calls to the server, with each failure put in words.
const UNREACHABLE = "The server cannot be reached. Is volcano-ray serve still running?";
const CAUSES = {
  queue_full: "The server is busy, and its queue is full.",
  replica_failed: "The model's process stopped. The server is starting another.",
  invalid_api_key: "This server needs an API key.",
};
const apiKey = el("input", { type: "password", autocomplete: "off" });
const keyField = el("label.card", { hidden: true }, "API key ", apiKey);

const failure = (error, status) => new Error(CAUSES[error?.code] ?? error?.message ?? `The server answered with status ${status}.`);

function unreachable(error) {
  throw error.name === "AbortError" ? error : new Error(UNREACHABLE);
}

async function call(path, body, signal) {
  const headers = { "Content-Type": "application/json", Authorization: `Bearer ${apiKey.value.trim()}` };
  const reply = await fetch(path, { headers, signal, ...(body && { method: "POST", body: JSON.stringify(body) }) }).catch(unreachable);
  if (reply.status === 401) keyField.hidden = false;
  if (!reply.ok) throw failure((await reply.json().catch(() => null))?.error, reply.status);
  return reply;
}

async function* chunksOf(reply) {
  const reader = reply.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", read; !(read = await reader.read().catch(unreachable)).done; ) {
    const lines = (rest + read.value).split("\n\n");
    rest = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: {"))) {
      const chunk = JSON.parse(line.slice(6));
      if (chunk.error) throw failure(chunk.error);
      yield chunk;
    }
  }
}
