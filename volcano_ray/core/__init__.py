"""The shared vocabulary: conversations, requests, answers, errors and images. No torch, no Ray."""
