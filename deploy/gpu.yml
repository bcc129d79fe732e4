# docker compose -f docker-compose.yml -f deploy/gpu.yml up --build --detach
x-gpu: &gpu
  deploy:
    resources:
      reservations:
        devices: [{ driver: nvidia, count: all, capabilities: [gpu] }]

services:
  prepare:
    build: { args: { TORCH_INDEX: "" } }  # PyPI's torch, which has CUDA
  chalk: *gpu
  ink: *gpu
  photo: *gpu
