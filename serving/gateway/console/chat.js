// A streaming chat with one model.
import { callGateway, byId, html } from "./page.js";
import { closeVoice } from "./voice.js";

let messages = [];
let running = null;

async function* sseEvents(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let read = await reader.read(); !read.done; read = await reader.read()) {
    const lines = (rest + read.value).split("\n");
    rest = lines.pop();
    for (const data of lines.filter((line) => line.startsWith("data:")).map((line) => line.slice(5).trim())) {
      if (data !== "[DONE]") yield JSON.parse(data);
    }
  }
}

async function streamAnswer(text) {
  const list = byId("messages"), conversation = messages, started = performance.now();
  const [reasoning, answer, note] = ["dim", "answer", "dim"].map((kind) => html("div", { class: kind }));
  list.append(html("div", { class: "message user" }, text), html("div", { class: "message" }, reasoning, answer, note));
  const question = { role: "user", content: text };
  const request = { model: byId("model").value, messages: [...conversation, question], stream: true };
  try {
    const body = JSON.stringify({ ...request, stream_options: { include_usage: true } });
    const response = await callGateway("v1/chat/completions", { method: "POST", body, signal: running.signal });
    for await (const { error, choices, usage } of sseEvents(response)) {
      if (error) throw new Error(error.message);
      const delta = choices?.[0]?.delta ?? {};
      const atBottom = list.scrollHeight - list.scrollTop - list.clientHeight < 120;
      reasoning.append(delta.reasoning ?? delta.reasoning_content ?? "");
      answer.append(delta.content ?? "");
      if (usage) {
        const seconds = ((performance.now() - started) / 1000).toFixed(1);
        const model = decodeURIComponent(response.headers.get("x-patchbay-model"));
        note.textContent = `${model} · ${usage.completion_tokens} tokens in ${seconds} s`;
      }
      if (atBottom) list.scrollTop = list.scrollHeight;
    }
  } catch (error) {
    const stopped = error.name === "AbortError";
    note.replaceWith(html("div", { class: stopped ? "dim" : "bad" }, stopped ? "Stopped." : error.message));
    list.scrollTop = list.scrollHeight;
  }
  // Chat templates require alternating roles, so a question with no answer is left out.
  if (answer.textContent) conversation.push(question, { role: "assistant", content: answer.textContent });
}

async function send() {
  const text = byId("prompt").value;
  if (running || !text.trim()) return;
  byId("prompt").value = "";
  byId("send").textContent = "Stop";
  running = new AbortController();
  await streamAnswer(text);
  running = null;
  byId("send").textContent = "Send";
}

export function clearChat() {
  running?.abort();
  closeVoice();
  messages = [];
  byId("messages").replaceChildren();
}

export function setModelOptions(models) {
  const choice = byId("model"), chosen = choice.value;
  const names = models.filter((model) => model.ready || model.name === chosen).map((model) => model.name);
  if (JSON.stringify(names) === JSON.stringify([...choice.options].map((option) => option.value))) return;
  choice.replaceChildren(...names.map((name) => new Option(name, name, false, name === chosen)));
}

byId("chat").addEventListener("submit", (event) => {
  event.preventDefault();
  if (running) running.abort();
  else send();
});
byId("prompt").addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  send();
});
byId("clear").addEventListener("click", clearChat);
