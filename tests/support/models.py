"""A scripted chat model: the only part of a test that is not real.

    model = ScriptedModel(replies=[calls(("refund", {"amount": 400})), "Done."])

A reply is text, an `AIMessage`, an exception to raise, or a function from the messages to one of
these. Replies are given in order, and the last one repeats. With `by_turn=True` the reply is chosen
by the number of `AIMessage`s in the prompt, which also suits many threads and fresh processes.
`model.seen` has the messages of each call. Usage counts words. It streams when asked to.
"""

import json
from typing import Any

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, AIMessageChunk
from langchain_core.outputs import ChatGeneration, ChatGenerationChunk, ChatResult
from langchain_core.utils.function_calling import convert_to_openai_tool
from pydantic import Field


def calls(*wanted, text=""):
    """A reply that calls tools, each `(name, args)` or `(name, args, id)`. Ids are `call-1`..."""
    tool_calls = [
        {"name": name, "args": args, "id": given[0] if given else f"call-{number}"}
        for number, (name, args, *given) in enumerate(wanted, 1)
    ]
    return AIMessage(text, tool_calls=tool_calls)


class ScriptedModel(BaseChatModel):
    replies: list[Any] = Field(default_factory=lambda: ["Done."])
    by_turn: bool = False
    model: str = "scripted-1"
    temperature: float = 0.0
    seen: list[Any] = Field(default_factory=list)
    streamed: int = 0
    """How many calls were answered in chunks."""

    @property
    def _llm_type(self):
        return "scripted"

    @property
    def _identifying_params(self):
        return {"model": self.model, "temperature": self.temperature}

    def _get_ls_params(self, stop=None, **options):
        return {**super()._get_ls_params(stop, **options), "ls_provider": "scripted"}

    def bind_tools(self, tools, *, tool_choice=None, **options):
        if tool_choice:
            options["tool_choice"] = tool_choice
        return self.bind(tools=[convert_to_openai_tool(tool) for tool in tools], **options)

    def _reply(self, messages):
        turn = sum(m.type == "ai" for m in messages) if self.by_turn else len(self.seen)
        self.seen.append(list(messages))
        reply = self.replies[min(turn, len(self.replies) - 1)]
        reply = reply(messages) if callable(reply) else reply
        if isinstance(reply, BaseException):
            raise reply
        reply = AIMessage(reply) if isinstance(reply, str) else reply.model_copy(deep=True)
        if reply.usage_metadata is None:
            read = sum(len(str(message.content).split()) for message in messages)
            wrote = len(str(reply.content).split()) + len(reply.tool_calls)
            usage = {"input_tokens": read, "output_tokens": wrote, "total_tokens": read + wrote}
            reply.usage_metadata = usage
        return reply

    def _generate(self, messages, stop=None, run_manager=None, **options):
        return ChatResult(generations=[ChatGeneration(message=self._reply(messages))])

    def _stream(self, messages, stop=None, run_manager=None, **options):
        reply = self._reply(messages)
        self.streamed += 1
        for number, word in enumerate(reply.text.split(" ")):
            yield ChatGenerationChunk(message=AIMessageChunk(f" {word}" if number else word))
        chunks = [
            {"name": call["name"], "args": json.dumps(call["args"]), "id": call["id"], "index": n}
            for n, call in enumerate(reply.tool_calls)
        ]
        last = AIMessageChunk(
            "", tool_call_chunks=chunks, usage_metadata=reply.usage_metadata, chunk_position="last"
        )
        yield ChatGenerationChunk(message=last)
