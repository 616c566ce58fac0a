// Push to talk: records while the button is held, and plays the answer from a realtime session.
import { callGateway, byId, html } from "./page.js";

const RATE = 24_000;
let context = null, session = null, held = false;

function show(...children) {
  byId("messages").append(...children);
  byId("messages").scrollTop = byId("messages").scrollHeight;
}

class Session {
  #socket;
  #answer = null;
  #responding = false;
  #speech = null;
  #playing = new Set();

  static async open(model) {
    const settings = { type: "realtime", model, audio: { input: { turn_detection: null } } };
    const request = { method: "POST", body: JSON.stringify({ session: settings }) };
    const secret = await (await callGateway("v1/realtime/client_secrets", request)).json();
    const url = new URL("v1/realtime", location.href).href.replace("http", "ws");
    const socket = new WebSocket(url, ["realtime", `openai-insecure-api-key.${secret.value}`]);
    await new Promise((resolve, reject) => {
      socket.onopen = resolve;
      socket.onerror = () => reject(new Error(`${model} opened no voice session. It needs a model that speaks.`));
    });
    return new Session(model, socket);
  }

  constructor(model, socket) {
    this.model = model;
    this.#socket = socket;
    socket.onmessage = ({ data }) => this.#receive(JSON.parse(data));
    socket.onclose = () => show(html("div", { class: "dim" }, "The voice session has ended."));
  }

  get isOpen() {
    return this.#socket.readyState === WebSocket.OPEN;
  }

  ask(samples) {
    const pcm = Int16Array.from(samples, (sample) => Math.max(-1, Math.min(1, sample)) * 32767);
    for (let at = 0; at < pcm.length; at += RATE / 2) {
      const audio = btoa(String.fromCharCode(...new Uint8Array(pcm.slice(at, at + RATE / 2).buffer)));
      this.#send("input_audio_buffer.append", { audio });
    }
    this.#send("input_audio_buffer.commit");
    this.#send("response.create");
    this.#answer = html("div", { class: "message" });
    show(html("div", { class: "message user" }, `Speech, ${(pcm.length / RATE).toFixed(1)} s`), this.#answer);
  }

  // Stops the answer, and tells the model how much of it was heard.
  interrupt() {
    if (this.#responding) this.#send("response.cancel");
    if (this.#playing.size) {
      const { id, seconds, end } = this.#speech, heard = seconds - Math.max(end - context.currentTime, 0);
      const audio_end_ms = Math.max(Math.floor(heard * 1000), 0);
      this.#send("conversation.item.truncate", { item_id: id, content_index: 0, audio_end_ms });
    }
    for (const source of this.#playing) source.stop();
    this.#playing.clear();
    this.#responding = false;
  }

  close() {
    this.interrupt();
    this.#socket.onclose = this.#socket.onmessage = null;
    this.#socket.close();
  }

  #send(type, fields) {
    if (this.isOpen) this.#socket.send(JSON.stringify({ type, ...fields }));
  }

  #receive({ type, item_id, delta, error }) {
    if (type === "response.created" || type === "response.done") this.#responding = type === "response.created";
    else if (type === "response.output_audio_transcript.delta") this.#answer.append(delta);
    else if (type === "response.output_audio.delta" && this.#responding) this.#play(item_id, delta);
    else if (error && error.code !== "response_cancel_not_active") show(html("div", { class: "bad" }, error.message));
  }

  #play(id, base64) {
    const pcm = new Int16Array(Uint8Array.from(atob(base64), (byte) => byte.charCodeAt()).buffer);
    const buffer = new AudioBuffer({ length: pcm.length, sampleRate: RATE });
    buffer.copyToChannel(Float32Array.from(pcm, (sample) => sample / 32768), 0);
    const source = new AudioBufferSourceNode(context, { buffer });
    if (this.#speech?.id !== id) this.#speech = { id, seconds: 0, end: 0 };
    const start = Math.max(this.#speech.end, context.currentTime);
    this.#speech.seconds += buffer.duration;
    this.#speech.end = start + buffer.duration;
    this.#playing.add(source);
    source.onended = () => this.#playing.delete(source);
    source.connect(context.destination);
    source.start(start);
  }
}

// Returns the samples, or null if the button was released at once, as it is for the browser's permission prompt.
async function record(released) {
  if (!navigator.mediaDevices) throw new Error("Browsers allow the microphone only over HTTPS or on localhost.");
  const microphone = await navigator.mediaDevices.getUserMedia({ audio: true });
  try {
    if (!held) return null;
    const recorder = new MediaRecorder(microphone);
    const recorded = new Promise((resolve) => (recorder.ondataavailable = ({ data }) => resolve(data)));
    recorder.start();
    byId("talk").textContent = "Listening";
    await released;
    recorder.stop();
    const file = await (await recorded).arrayBuffer();
    return file.byteLength ? (await context.decodeAudioData(file)).getChannelData(0) : null;
  } finally {
    for (const track of microphone.getTracks()) track.stop();
  }
}

let release = null;

async function talk() {
  if (release) return;
  held = true;
  const released = new Promise((resolve) => (release = resolve)), model = byId("model").value;
  context ??= new AudioContext({ sampleRate: RATE });
  session?.interrupt();
  try {
    const samples = await record(released);
    if (!samples) return;
    if (session?.model !== model || !session.isOpen) {
      closeVoice();
      session = await Session.open(model);
    }
    session.ask(samples);
  } catch (error) {
    show(html("div", { class: "bad" }, error.message));
  } finally {
    release = null;
    byId("talk").textContent = "Hold to talk";
  }
}

function stopTalking() {
  held = false;
  release?.();
}

export function closeVoice() {
  session?.close();
  session = null;
}

byId("talk").addEventListener("pointerdown", talk);
byId("talk").addEventListener("keydown", ({ key, repeat }) => key === " " && !repeat && talk());
for (const name of ["pointerup", "pointerleave", "pointercancel", "keyup", "blur"]) {
  byId("talk").addEventListener(name, stopTalking);
}
