"""Moto's S3 server on loopback:  python s3_server.py PORT [SECONDS_A_REQUEST BYTES_A_SECOND]

It answers each line of its input with `ok`. `stop` closes its port, and `start` opens it again with the same objects.
"""

import logging
import math
import sys
import threading
import time

from moto.server import DomainDispatcherApplication, create_backend_app
from werkzeug.serving import make_server


def serve(port, latency=0, rate=math.inf):
    moto, link = DomainDispatcherApplication(create_backend_app), threading.Lock()

    def slowed(request, respond):
        time.sleep(latency)
        if (size := int(request.get("CONTENT_LENGTH") or 0)) > 2**20:
            with link:  # the parts of an upload share it
                time.sleep(size / rate)
        return moto(request, respond)

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    for line in sys.stdin:
        if line == "start\n":
            server = make_server("127.0.0.1", int(port), slowed, threaded=True)
            threading.Thread(target=server.serve_forever, daemon=True).start()
        else:
            server.shutdown()
            server.server_close()
        print("ok", flush=True)


if __name__ == "__main__":
    serve(*map(float, sys.argv[1:]))
