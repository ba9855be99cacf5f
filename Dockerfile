# On Linux, torch's own wheel brings the CUDA libraries, so one image serves CPU and GPU nodes.
FROM python:3.11-slim

ENV PYTHONUNBUFFERED=1 PIP_NO_CACHE_DIR=1

# torch is most of the image. In a layer of its own, it outlives changes to the code.
COPY constraints.txt /src/
RUN pip install --constraint /src/constraints.txt torch

COPY pyproject.toml README.md LICENSE /src/
COPY components/opd.py /src/components/
COPY elastic_opd /src/elastic_opd
RUN pip install --constraint /src/constraints.txt '/src[tensorboard,prometheus]' && rm -r /src

RUN useradd --uid 1000 --create-home opd
USER 1000
WORKDIR /home/opd

# No ENTRYPOINT: TorchX and the manifests each give the whole command.
CMD ["elastic-opd", "--help"]
