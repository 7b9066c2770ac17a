#!/usr/bin/env python3
"""A loopback stand-in for model APIs, for testing coding-agent CLIs without an account.

    python3 stand_in.py --port 0 --case success --command 'echo hi > hello.txt'

Prints its port on the first line of stdout, then serves until it is ended.
Speaks Anthropic Messages, OpenAI Responses, OpenAI Chat Completions, Gemini
generateContent and Ollama /api/chat, chosen by the request path.

It keeps no conversation state. A request that offers a shell tool and holds no
tool result gets one call of that tool with --command. Any other request gets
--text. Every reply reports 100 input and 20 output tokens.
"""

import argparse
import json
import sys
import threading
import time
from collections.abc import Callable, Sequence
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

Json = dict[str, Any]
Headers = dict[str, str]
Call = tuple[str, Json]  # a tool's name and arguments
Reply = tuple[
    Sequence[Any], Json
]  # the streamed events, and the whole reply for a request that does not stream

ERRORS = [
    "rate_limit",
    "usage_limit",
    "overloaded",
    "server_error",
    "auth",
    "no_credit",
    "unknown_model",
    "context_overflow",
]
CASES = ["success", "hang", "cut_stream"] + ERRORS
SHELL_TOOLS = [
    "Bash",
    "bash",
    "exec_command",
    "shell_command",
    "shell",
    "run_shell_command",
    "developer__shell",
]
TOOL_RESULT_MARKS = [
    '"type": "tool_result"',
    '"type": "function_call_output"',
    '"role": "tool"',
    '"functionResponse":',
]
TOKENS_IN, TOKENS_OUT = 100, 20


def api_of(path: str) -> str | None:
    for mark, api in [
        ("/messages", "anthropic"),
        ("/responses", "responses"),
        ("/chat/completions", "chat"),
        ("/api/chat", "ollama"),
        ("enerateContent", "gemini"),
    ]:
        if mark in path:
            return api
    return None


def shell_call(body: Json, command: str) -> Call | None:
    """The shell call, when that is the next step."""
    history = json.dumps([body.get(k) for k in ("messages", "input", "contents")])
    if any(mark in history for mark in TOOL_RESULT_MARKS):
        return None
    offered: dict[str, Json] = {}
    for tool in body.get("tools") or []:
        for t in tool.get("functionDeclarations") or [tool.get("function") or tool]:
            offered[t.get("name")] = t
    name = next((n for n in SHELL_TOOLS if n in offered), None)
    if name is None:
        return None
    t = offered[name]
    schema = t.get("input_schema") or t.get("parameters") or t.get("parametersJsonSchema") or {}
    props = schema.get("properties", {})
    key = "cmd" if "cmd" in props else "command"
    args = {key: ["sh", "-c", command] if props.get(key, {}).get("type") == "array" else command}
    if "description" in props:
        args["description"] = "Run the scripted command"
    return name, args


def error_reply(api: str, case: str, model: str, opts: argparse.Namespace) -> tuple[int, Headers, Json]:
    """(status, headers, body) in the shape that each provider uses."""
    reset = int(time.time()) + opts.reset_in
    wait = {"retry-after": str(opts.retry_after)}
    if api == "anthropic":
        unified = "anthropic-ratelimit-unified-"
        status, kind, text, headers = {
            "rate_limit": (
                429,
                "rate_limit_error",
                "This request would exceed your rate limit of 50 requests per minute.",
                wait,
            ),
            "usage_limit": (
                429,
                "rate_limit_error",
                "This request would exceed your account's rate limit. Please try again later.",
                {
                    "retry-after": str(opts.reset_in),
                    unified + "status": "rejected",
                    unified + "reset": str(reset),
                    unified + "representative-claim": "five_hour",
                    unified + "5h-status": "rejected",
                    unified + "5h-utilization": "1.0",
                    unified + "5h-reset": str(reset),
                },
            ),
            "overloaded": (529, "overloaded_error", "Overloaded", {}),
            "server_error": (500, "api_error", "Internal server error", {}),
            "auth": (401, "authentication_error", "invalid x-api-key", {}),
            "no_credit": (
                400,
                "invalid_request_error",
                "Your credit balance is too low to access the Anthropic API.",
                {},
            ),
            "unknown_model": (404, "not_found_error", f"model: {model}", {}),
            "context_overflow": (
                400,
                "invalid_request_error",
                "prompt is too long: 250000 tokens > 200000 maximum",
                {},
            ),
        }[case]
        return status, headers, {"type": "error", "error": {"type": kind, "message": text}}
    if api == "gemini":

        def quota(quota_id: str, seconds: int) -> list[Json]:
            rpc = "type.googleapis.com/google.rpc."
            return [
                {"@type": rpc + "QuotaFailure", "violations": [{"quotaId": quota_id}]},
                {"@type": rpc + "RetryInfo", "retryDelay": f"{seconds}s"},
            ]

        status, kind, text, details = {
            "rate_limit": (
                429,
                "RESOURCE_EXHAUSTED",
                "You exceeded your current quota.",
                quota("GenerateRequestsPerMinutePerProjectPerModel", opts.retry_after),
            ),
            "usage_limit": (
                429,
                "RESOURCE_EXHAUSTED",
                "You exceeded your current quota.",
                quota("GenerateRequestsPerDayPerProjectPerModel", opts.reset_in),
            ),
            "overloaded": (503, "UNAVAILABLE", "The model is overloaded. Please try again later.", []),
            "server_error": (500, "INTERNAL", "An internal error has occurred.", []),
            "auth": (401, "UNAUTHENTICATED", "Request had invalid authentication credentials.", []),
            "no_credit": (429, "RESOURCE_EXHAUSTED", "Your prepayment credits are depleted.", []),
            "unknown_model": (404, "NOT_FOUND", f"models/{model} is not found for API version v1beta.", []),
            "context_overflow": (
                400,
                "INVALID_ARGUMENT",
                "The input token count (1250000) exceeds the maximum number of tokens allowed (1048576).",
                [],
            ),
        }[case]
        return status, {}, {"error": {"code": status, "message": text, "status": kind, "details": details}}
    status, kind, code, text, headers = {
        "rate_limit": (
            429,
            "requests",
            "rate_limit_exceeded",
            f"Rate limit reached for {model}. Please try again in {opts.retry_after}s.",
            wait,
        ),
        "usage_limit": (
            429,
            "usage_limit_reached",
            None,
            "The usage limit has been reached",
            {"retry-after": str(opts.reset_in)},
        ),
        "overloaded": (
            503,
            "server_error",
            "server_is_overloaded",
            "The server is overloaded. Please try again later.",
            {},
        ),
        "server_error": (
            500,
            "server_error",
            None,
            "The server had an error while processing your request.",
            {},
        ),
        "auth": (401, "invalid_request_error", "invalid_api_key", "Incorrect API key provided.", {}),
        "no_credit": (
            429,
            "insufficient_quota",
            "insufficient_quota",
            "You exceeded your current quota, please check your plan and billing details.",
            {},
        ),
        "unknown_model": (
            404,
            "invalid_request_error",
            "model_not_found",
            f"The model `{model}` does not exist or you do not have access to it.",
            {},
        ),
        "context_overflow": (
            400,
            "invalid_request_error",
            "context_length_exceeded",
            "This model's maximum context length is 128000 tokens. However, your messages resulted in 250000 tokens.",
            {},
        ),
    }[case]
    if api == "ollama":
        return status, headers, {"error": f"model '{model}' not found" if case == "unknown_model" else text}
    error: Json = {"message": text, "type": kind, "param": None, "code": code}
    if case == "usage_limit":
        error.update(plan_type="plus", resets_at=reset, resets_in_seconds=opts.reset_in)
    return status, headers, {"error": error}


def anthropic(model: str, call: Call | None, text: str, n: int) -> Reply:
    block: Json
    if call:
        block = {"type": "tool_use", "id": f"toolu_{n}", "name": call[0], "input": call[1]}
        empty, delta = (
            {**block, "input": {}},
            {"type": "input_json_delta", "partial_json": json.dumps(call[1])},
        )
    else:
        block = {"type": "text", "text": text}
        empty, delta = {**block, "text": ""}, {"type": "text_delta", "text": text}
    stop = {"stop_reason": "tool_use" if call else "end_turn", "stop_sequence": None}
    head: Json = {
        "id": f"msg_{n}",
        "type": "message",
        "role": "assistant",
        "model": model,
        "content": [],
        "stop_reason": None,
        "usage": {"input_tokens": TOKENS_IN, "output_tokens": 1},
    }
    return [
        {"type": "message_start", "message": head},
        {"type": "content_block_start", "index": 0, "content_block": empty},
        {"type": "content_block_delta", "index": 0, "delta": delta},
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": stop, "usage": {"output_tokens": TOKENS_OUT}},
        {"type": "message_stop"},
    ], {**head, **stop, "content": [block], "usage": {"input_tokens": TOKENS_IN, "output_tokens": TOKENS_OUT}}


def responses(model: str, call: Call | None, text: str, n: int) -> Reply:
    item: Json
    if call:
        item = {
            "type": "function_call",
            "id": f"fc_{n}",
            "call_id": f"call_{n}",
            "name": call[0],
            "arguments": json.dumps(call[1]),
            "status": "completed",
        }
        empty, delta = (
            {**item, "arguments": ""},
            {"type": "response.function_call_arguments.delta", "delta": item["arguments"]},
        )
    else:
        item = {
            "type": "message",
            "id": f"msg_{n}",
            "role": "assistant",
            "status": "completed",
            "content": [{"type": "output_text", "text": text, "annotations": []}],
        }
        empty, delta = (
            {**item, "content": []},
            {"type": "response.output_text.delta", "content_index": 0, "delta": text},
        )
    head: Json = {
        "id": f"resp_{n}",
        "object": "response",
        "created_at": int(time.time()),
        "model": model,
        "status": "in_progress",
        "output": [],
    }
    whole = {
        **head,
        "status": "completed",
        "output": [item],
        "usage": {
            "input_tokens": TOKENS_IN,
            "input_tokens_details": {"cached_tokens": 0},
            "output_tokens": TOKENS_OUT,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": TOKENS_IN + TOKENS_OUT,
        },
    }
    return [
        {"type": "response.created", "response": head},
        {"type": "response.output_item.added", "output_index": 0, "item": empty},
        {**delta, "item_id": item["id"], "output_index": 0},
        {"type": "response.output_item.done", "output_index": 0, "item": item},
        {"type": "response.completed", "response": whole},
    ], whole


def chat(model: str, call: Call | None, text: str, n: int) -> Reply:
    message: Json = {"role": "assistant", "content": None if call else text}
    if call:
        message["tool_calls"] = [
            {
                "index": 0,
                "id": f"call_{n}",
                "type": "function",
                "function": {"name": call[0], "arguments": json.dumps(call[1])},
            }
        ]
    stop = "tool_calls" if call else "stop"
    head: Json = {
        "id": f"chatcmpl-{n}",
        "object": "chat.completion.chunk",
        "created": int(time.time()),
        "model": model,
    }
    usage = {
        "prompt_tokens": TOKENS_IN,
        "completion_tokens": TOKENS_OUT,
        "total_tokens": TOKENS_IN + TOKENS_OUT,
    }
    return [
        {**head, "choices": [{"index": 0, "delta": {"role": "assistant"}, "finish_reason": None}]},
        {**head, "choices": [{"index": 0, "delta": message, "finish_reason": None}]},
        {**head, "choices": [{"index": 0, "delta": {}, "finish_reason": stop}], "usage": usage},
        "[DONE]",
    ], {
        **head,
        "object": "chat.completion",
        "usage": usage,
        "choices": [{"index": 0, "message": message, "finish_reason": stop}],
    }


def gemini(model: str, call: Call | None, text: str, n: int) -> Reply:
    part = {"functionCall": {"name": call[0], "args": call[1]}} if call else {"text": text}
    whole = {
        "candidates": [{"index": 0, "content": {"role": "model", "parts": [part]}, "finishReason": "STOP"}],
        "modelVersion": model,
        "responseId": f"resp_{n}",
        "usageMetadata": {
            "promptTokenCount": TOKENS_IN,
            "candidatesTokenCount": TOKENS_OUT,
            "totalTokenCount": TOKENS_IN + TOKENS_OUT,
        },
    }
    return [
        {"candidates": [{"index": 0, "content": {"role": "model", "parts": [{"text": ""}]}}]},
        whole,
    ], whole


def ollama(model: str, call: Call | None, text: str, n: int) -> Reply:
    message: Json = {"role": "assistant", "content": "" if call else text}
    if call:
        message["tool_calls"] = [
            {"id": f"call_{n}", "function": {"index": 0, "name": call[0], "arguments": call[1]}}
        ]
    head: Json = {"model": model, "created_at": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())}
    end = {
        **head,
        "message": {"role": "assistant", "content": ""},
        "done": True,
        "done_reason": "stop",
        "prompt_eval_count": TOKENS_IN,
        "eval_count": TOKENS_OUT,
    }
    return [{**head, "message": message, "done": False}, end], {**end, "message": message}


BUILDERS: dict[str, Callable[[str, Call | None, str, int], Reply]] = {
    "anthropic": anthropic,
    "responses": responses,
    "chat": chat,
    "gemini": gemini,
    "ollama": ollama,
}


class Server(ThreadingHTTPServer):
    def __init__(self, opts: argparse.Namespace) -> None:
        super().__init__(("127.0.0.1", opts.port), Handler)
        self.opts = opts
        self.count = 0
        self.lock = threading.Lock()


class Handler(BaseHTTPRequestHandler):
    server: Server

    def log_message(self, format: str, *args: object) -> None:
        pass

    def send(
        self,
        status: int,
        payload: Json | str,
        headers: Headers | None = None,
        content_type: str = "application/json",
    ) -> None:
        data = (payload if isinstance(payload, str) else json.dumps(payload)).encode()
        self.send_response(status)
        for name, value in {
            "content-type": content_type,
            "content-length": str(len(data)),
            **(headers or {}),
        }.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(data)

    def do_GET(self) -> None:
        self.send(404, {"error": {"message": "the stand-in serves POST only"}})

    do_HEAD = do_GET

    def do_POST(self) -> None:
        server, opts = self.server, self.server.opts
        try:
            body = json.loads(self.rfile.read(int(self.headers.get("content-length") or 0)))
        except ValueError:
            return self.send(400, {"error": {"message": "the body is not JSON"}})
        if "count_tokens" in self.path or "countTokens" in self.path:
            return self.send(200, {"input_tokens": TOKENS_IN, "totalTokens": TOKENS_IN})
        api = api_of(self.path)
        if api is None:
            return self.send(404, {"error": {"message": "unknown path"}})
        with server.lock:
            server.count += 1
            n = server.count
            if opts.log:
                with open(opts.log, "a", encoding="utf-8") as log:
                    print(
                        json.dumps({"time": round(time.time(), 2), "path": self.path, "body": body}), file=log
                    )
        model = body.get("model") or self.path.split("/models/")[-1].split(":")[0]
        failing = n > opts.after and (opts.times is None or n <= opts.after + opts.times)
        case = opts.case if failing else "success"
        if opts.key and not any(value.removeprefix("Bearer ") == opts.key for value in self.headers.values()):
            case = "auth"
        if case == "hang":
            threading.Event().wait()
        if case in ERRORS:
            status, headers, payload = error_reply(api, case, model, opts)
            return self.send(status, payload, headers)
        events, whole = BUILDERS[api](model, shell_call(body, opts.command), opts.text, n)
        if not (body.get("stream", api == "ollama") or "streamGenerate" in self.path):
            return None if case == "cut_stream" else self.send(200, whole)
        if case == "cut_stream":
            events = events[:1]
        if api == "ollama":
            return self.send(
                200, "".join(json.dumps(e) + "\n" for e in events), content_type="application/x-ndjson"
            )
        frames = [
            (f"event: {e['type']}\n" if api in ("anthropic", "responses") else "")
            + f"data: {e if isinstance(e, str) else json.dumps(e)}\n\n"
            for e in events
        ]
        self.send(200, "".join(frames), content_type="text/event-stream")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--port", type=int, default=0, help="0 picks a free port")
    parser.add_argument("--case", choices=CASES, default="success")
    parser.add_argument(
        "--command", default="echo hi > hello.txt", help="what the shell tool is asked to run"
    )
    parser.add_argument("--text", default="Done: wrote hello.txt.", help="the final message")
    parser.add_argument(
        "--after", type=int, default=0, help="answer this many requests well before --case applies"
    )
    parser.add_argument("--times", type=int, help="apply --case this many times, then recover")
    parser.add_argument("--retry-after", type=int, default=1, help="seconds, for rate_limit")
    parser.add_argument("--reset-in", type=int, default=7200, help="seconds, for usage_limit")
    parser.add_argument("--key", help="refuse a request that has this key in none of its headers")
    parser.add_argument("--log", help="append each model request to this JSON Lines file")
    opts = parser.parse_args()
    server = Server(opts)
    print(server.server_address[1], flush=True)
    try:
        server.serve_forever()
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
