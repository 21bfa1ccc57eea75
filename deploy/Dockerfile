# The image for deploy/rayjob.yaml:  make wheel && docker build -f deploy/Dockerfile -t cdcls:TAG .
FROM rayproject/ray:2.61.0-py311
# torch.compile needs a compiler.
RUN sudo apt-get update -q && sudo apt-get install -qy --no-install-recommends g++ && sudo rm -rf /var/lib/apt/lists/*
COPY constraints.txt dist/cdcls-*.whl /tmp/cdcls/
RUN pip install --no-cache-dir --constraint /tmp/cdcls/constraints.txt /tmp/cdcls/cdcls-*.whl
ENV RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=http://127.0.0.1:9
