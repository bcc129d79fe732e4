# docker compose -f docker-compose.yml -f deploy/gpu.yml up --build --detach
x-gpu: &gpu
  deploy:
    resources:
      reservations:
        devices: [{ driver: nvidia, count: all, capabilities: [gpu] }]

services:
  chalk: *gpu
  ink: *gpu
  photo: *gpu
