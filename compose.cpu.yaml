# For a host without GPUs: docker compose -f compose.yaml -f compose.cpu.yaml up
services:
  worker:
    deploy: !reset null
