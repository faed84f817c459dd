"""What benchmarks/service.py compares with: `python service_peers.py echo|naive SOCKET [DEVICE]`."""

import socket
import sys
import warnings

import uvicorn


async def echo(scope, receive, send):
    """A bare ASGI app."""
    body, more = b"", True
    while more:
        message = await receive()
        body, more = body + message["body"], message["more_body"]
    await send({"type": "http.response.start", "status": 200, "headers": [(b"content-length", b"%d" % len(body))]})
    await send({"type": "http.response.body", "body": body})


def naive(device):
    """What a team writes in an afternoon."""
    import torch
    from fastapi import FastAPI, Request, Response

    warnings.filterwarnings("ignore", "The given buffer is not writable")
    app = FastAPI()

    @app.post("/relu")
    async def relu(request: Request):
        x = torch.frombuffer(await request.body(), dtype=torch.float32).to(device)
        return Response(torch.relu(x).cpu().numpy().tobytes())

    return app


if __name__ == "__main__":
    app = echo if sys.argv[1] == "echo" else naive(sys.argv[3])
    config = uvicorn.Config(app, lifespan="off", access_log=False, log_level="warning", timeout_keep_alive=75)
    uvicorn.Server(config).run([socket.socket(fileno=int(sys.argv[2]))])
