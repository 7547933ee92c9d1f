// The chat box. Its requests are an ordinary client's, with the API key that is typed beside it.

const CHAT_MAX_TOKENS = 512;
let chatMessages = [];
let runningChat = null;

function drawChatModels({ model_states: models }) {
  const option = ({ name }) => withAttributes(el("option", "", name), { value: name, "data-key": name });
  update(byId("chat-model"), ...models.map(option));
}

// Yields each event's JSON. A stream with no `[DONE]` has been cut.
async function* chatEvents(reply) {
  const reader = reply.body.pipeThrough(new TextDecoderStream()).getReader();
  let pending = "";
  for (let read = await reader.read(); !read.done; read = await reader.read()) {
    const lines = (pending + read.value).split("\n");
    pending = lines.pop();
    for (const line of lines.filter((each) => each.startsWith("data:"))) {
      const data = line.slice("data:".length).trim();
      if (data === "[DONE]") return;
      yield JSON.parse(data);
    }
  }
  throw new CallError(0, "The reply broke off.");
}

async function streamAnswer(messages, view, signal) {
  const key = byId("chat-key").value.trim();
  if (!fitsHeader(key)) throw new CallError(0, "The API key has characters that no key can have.");
  const body = JSON.stringify({ model: byId("chat-model").value, messages, stream: true, max_tokens: CHAT_MAX_TOKENS });
  const reply = await send("chat", { method: "POST", body, signal, headers: { "x-fleet-api-key": key } });
  const id = reply.headers.get("x-fleet-request-id");
  view.note.append(button("Explain", "explain", id, { className: "link" }));
  for await (const event of chatEvents(reply)) {
    if (event.error) throw new CallError(0, event.error.message ?? String(event.error));
    const { delta = {}, finish_reason: finish } = event.choices?.[0] ?? {};
    view.thoughts.append(delta.reasoning_content ?? delta.reasoning ?? "");
    view.answer.append(delta.content ?? "");
    if (finish === "length") view.note.prepend("It reached the limit on tokens. ");
    byId("chat-log").scrollTop = byId("chat-log").scrollHeight;
  }
}

onSubmit("chat-form", async () => {
  if (runningChat) return;
  const conversation = chatMessages;
  const question = { role: "user", content: byId("chat-text").value };
  const view = { thoughts: el("span", "muted thoughts"), answer: el("span", "answer"), note: el("small") };
  byId("chat-log").append(el("p", "user", question.content), el("p", "assistant", view.thoughts, view.answer, view.note));
  byId("chat-text").value = "";
  byId("chat-stop").hidden = false;
  runningChat = new AbortController();
  try {
    await streamAnswer([...conversation, question], view, runningChat.signal);
    conversation.push(question, { role: "assistant", content: view.answer.textContent });
  } catch (error) {
    const problem = error instanceof CallError ? [error.status, error.message].filter(Boolean).join(": ") : "The reply broke off.";
    view.note.prepend(runningChat.signal.aborted ? "Stopped." : el("span", "bad text", problem), " ");
    byId("chat-text").value ||= question.content;
  }
  runningChat = null;
  byId("chat-stop").hidden = true;
  byId("chat-log").scrollTop = byId("chat-log").scrollHeight;
});

actions.stopChat = () => runningChat?.abort();

actions.clearChat = () => {
  actions.stopChat();
  chatMessages = [];
  update(byId("chat-log"));
};
