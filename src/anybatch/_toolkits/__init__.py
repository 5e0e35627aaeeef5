"""PaddleSeg and PaddleDetection: their configs, their batches and their evaluation."""
