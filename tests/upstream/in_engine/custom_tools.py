"""Custom tools on /v1/responses: inside a namespace, and with a grammar."""

from tests.upstream.in_engine.server import events, require_success

TOOL = {"type": "custom", "name": "run", "description": "Runs one command"}
NAMESPACE = {"type": "namespace", "name": "shell", "description": "A shell", "tools": [TOOL]}
GRAMMAR = {"type": "grammar", "syntax": "regex", "definition": "ls|pwd"}
CALLS = {
    "glm-5.3": "shell__run<arg_key>input</arg_key><arg_value>ls</arg_value>",
    "nemotron-3": "\n<function=shell__run>\n<parameter=input>\nls\n</parameter>\n</function>\n",
}


def _calls(server, call, stream):
    output = f"A listing.</think><tool_call>{call}</tool_call>"
    response = require_success(
        server.post("/responses", output, input="List the files", tools=[NAMESPACE], stream=stream)
    )
    if stream:
        items = [event["item"] for event in events(response) if event["type"] == "response.output_item.done"]
    else:
        items = response.json()["output"]
    fields = ("type", "namespace", "name", "input")
    return [{field: item.get(field) for field in fields} for item in items if item["type"] != "reasoning"]


def _observe_server(server, call):
    result = {"non-streaming": _calls(server, call, stream=False), "streaming": _calls(server, call, stream=True)}
    result["namespace prompt"] = server.prompt()
    response = server.post("/responses", input="List the files", tools=[TOOL | {"format": GRAMMAR}])
    return result | {"grammar status": response.status_code, "grammar prompt": server.prompt()}


def observe(recipes):
    return {recipe: _observe_server(recipes.server(recipe), call) for recipe, call in CALLS.items()}
