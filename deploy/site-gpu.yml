# docker compose -f deploy/site.yml -f deploy/site-gpu.yml up --build --detach
services:
  site:
    build: { args: { TORCH_INDEX: "" } }  # PyPI's torch, which has CUDA
    deploy:
      resources:
        reservations:
          devices: [{ driver: nvidia, count: all, capabilities: [gpu] }]
