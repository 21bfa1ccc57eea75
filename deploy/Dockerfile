# The image for deploy/rayjob.yaml:  make wheel && docker build -f deploy/Dockerfile -t cdcls:0.1.0 .
FROM rayproject/ray:2.61.0-py311
COPY constraints.txt dist/cdcls-*.whl /tmp/cdcls/
RUN pip install --no-cache-dir --constraint /tmp/cdcls/constraints.txt /tmp/cdcls/cdcls-*.whl
ENV RAY_USAGE_STATS_ENABLED=0 CDCLS_DATA=/mnt/shared/data
