"""A replica that can be made to fail at a chosen moment, and whose arithmetic is the same in every run.

It speaks the part of vLLM's protocol that we use. tests/gpu_stack/test_replicas.py holds the real one to the same.
"""

import json
import threading
from contextlib import suppress
from copy import deepcopy
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer


class Refusal(Exception):
    pass


class StandIn:
    def __init__(self, model, context=2048, port=0):
        self.context = context
        self.requests = []  # the bodies of those that it has answered with samples
        self.loads = []  # the names of the weights that it was given
        self.keys = set()
        self.before_sampling = lambda body: None
        self.state = "up"  # or "dead", "hung" and "cut", which breaks its answers off
        self.ignores_temperature = False
        self._models = {}
        self._thawed = threading.Event()
        self.restart(model)
        self._server = ThreadingHTTPServer(("127.0.0.1", port), _Handler)
        self._server.socket.listen(1024)
        self._server.replica = self
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=[0.02], daemon=True).start()

    def restart(self, model=None):
        """Come back with nothing loaded."""
        self.root = str(model or self.root)
        if self.root not in self._models:
            loaded = AutoModelForCausalLM.from_pretrained(self.root, dtype=torch.float32)
            self._models[self.root] = loaded, AutoTokenizer.from_pretrained(self.root)
        self._base, self._tokenizer = self._models[self.root]
        self.adapters, self.version, self.state = {}, "default", "up"

    def close(self):
        self._thawed.set()
        self._server.shutdown()
        self._server.server_close()

    def answer(self, path, body):
        if body.get("stream"):
            self.before_sampling(body)
        if self.state == "hung":
            self._thawed.wait()
        if self.state in ("dead", "hung"):
            raise ConnectionError
        return getattr(self, "_" + path.rpartition("/")[2].replace("models", "listing"))(body)

    def _health(self, _):
        return {}

    def _listing(self, _):
        base = {"id": "base", "root": self.root, "parent": None, "max_model_len": self.context}
        return {"data": [base, *(base | {"id": name, "parent": "base"} for name in list(self.adapters))]}

    def _detokenize(self, body):
        return {"prompt": self._tokenizer.decode(body["tokens"])}

    def _load_lora_adapter(self, body):
        name, folder = body["lora_name"], Path(body["lora_path"])
        if name in self.adapters:
            raise Refusal(400, f"The lora adapter '{name}' has already been loaded.")
        settings = json.loads((folder / "adapter_config.json").read_text())
        factors, merged = load_file(folder / "adapter_model.safetensors"), deepcopy(self._base)
        for key in filter(lambda key: "lora_A" in key, factors):
            weight = merged.get_parameter(key.removeprefix("base_model.model.").replace(".lora_A", ""))
            weight.data += (
                factors[key.replace("lora_A", "lora_B")] @ factors[key] * settings["lora_alpha"] / settings["r"]
            )
        self.adapters[name] = merged
        self.loads.append(name)
        return {}

    def _unload_lora_adapter(self, body):
        self.adapters.pop(body["lora_name"], None)
        return {}

    def _weight_info(self, _):
        return {"weight_version": self.version}

    def _update_weight_version(self, body):
        self.version = body["new_version"]
        return {}

    def _collective_rpc(self, body):
        self._base = deepcopy(self._base)
        self._base.load_state_dict(load_file(Path(body["kwargs"]["weights_path"], "model.safetensors")))
        self.loads.append(Path(body["kwargs"]["weights_path"]).name)
        return {}

    @torch.no_grad()
    def _completions(self, body):
        if not body.get("stream"):
            return {"choices": [self._likeliest(ids, body) for ids in body["prompt"]]}
        if body["model"] != "base" and body["model"] not in self.adapters:
            raise Refusal(404, f"The model `{body['model']}` does not exist.")
        if len(body["prompt"]) + body["max_tokens"] > self.context:
            raise Refusal(400, "The prompt is too long.")
        rows = [self._write(body, number) for number in range(body["n"])]
        if self.state == "cut":
            return rows[:-1]
        self.requests.append(body)
        return rows

    def _likeliest(self, ids, body):
        logits = self._base(torch.tensor([ids])).logits[0, -1] / (
            1 if self.ignores_temperature else body["temperature"]
        )
        top = zip(*logits.log_softmax(-1).topk(body["logprobs"]), strict=True)
        return {"logprobs": {"top_logprobs": [{f"token_id:{token}": float(value) for value, token in top}]}}

    def _write(self, body, number):
        generator = torch.Generator().manual_seed(body["seed"] + number)
        ids, logprobs, ending = [], [], "length"
        while len(ids) < body["max_tokens"] and ending == "length":
            model = self.adapters.get(body["model"], self._base)  # anew, so that a change in the middle would show
            logits = model(torch.tensor([body["prompt"] + ids]), use_cache=False).logits[0, -1]
            table = (logits / (body["temperature"] or 1e-4)).log_softmax(-1)
            ids.append(int(torch.multinomial(table.exp(), 1, generator=generator)))
            logprobs.append(float(table[ids[-1]]))
            if ids[-1] in body["stop_token_ids"] or any(text in self._tokenizer.decode(ids) for text in body["stop"]):
                ending = "stop"
        piece = {"index": number, "token_ids": ids, "logprobs": {"token_logprobs": logprobs}, "finish_reason": ending}
        return {"choices": [piece]}


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
        self.server.replica.keys.add(self.headers.get("Authorization"))
        with suppress(ConnectionError):
            try:
                status, answer = 200, self.server.replica.answer(self.path, body)
            except Refusal as refusal:
                status, answer = refusal.args[0], {"error": refusal.args[1]}
            is_stream = isinstance(answer, list)
            text = "".join(f"data: {json.dumps(each)}\n\n" for each in answer) if is_stream else json.dumps(answer)
            self.send_response(status)
            self.send_header("Content-Type", "text/event-stream" if is_stream else "application/json")
            self.end_headers()
            self.wfile.write(text.encode())

    do_GET = do_POST

    def log_message(self, *_):
        pass
