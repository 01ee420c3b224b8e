# Runs exported models on a CPU. docs/deployment.md has the commands.
FROM docker.io/library/python:3.14-slim

ARG EXTRAS=camera,serve
COPY . /tmp/edge-cil
RUN pip install --no-cache-dir "/tmp/edge-cil[$EXTRAS]" && rm -r /tmp/edge-cil

# Mount the folder that holds site.toml and the models here, and run as its owner.
WORKDIR /site
USER 1000:1000
ENTRYPOINT ["edge-cil"]
CMD ["run", "--config", "site.toml"]
