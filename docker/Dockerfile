# For NVIDIA GPUs on x86-64. In the repository's root: docker build -f docker/Dockerfile -t slime .
# The devel image, because SGLang compiles some kernels with nvcc at first use. Its CUDA is that of torch 2.11 on PyPI.
FROM nvidia/cuda:13.0.1-devel-ubuntu24.04

RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \
        'python3.12-venv=3.12.*' 'python3.12-dev=3.12.*' 'libnuma1=2.*' 'ibverbs-providers=50.*' \
    && rm -rf /var/lib/apt/lists/* \
    && python3.12 -m venv /opt/venv

# The hook of torch_memory_saver is preloaded, so it needs libcudart before torch has loaded one.
ENV PATH=/opt/venv/bin:$PATH \
    LD_LIBRARY_PATH=/usr/local/cuda/lib64:$LD_LIBRARY_PATH

WORKDIR /opt/slime
COPY requirements/gpu.lock requirements/
RUN pip install --no-cache-dir --no-deps --requirement requirements/gpu.lock

COPY . .
RUN pip install --no-cache-dir --no-deps --editable .

CMD ["bash"]
