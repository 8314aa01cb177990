"""Examples for the OpenAPI spec."""

from typing import Any

_POLICIES = {
    "block": {
        "summary": "Block two sources for a quarter of an hour",
        "value": {
            "name": "ssh-scanners",
            "ttl": "15m",
            "rules": [{"action": "deny", "source": ["198.51.100.7", "2001:db8::/48"]}],
        },
    },
    "baseline": {
        "summary": "Let in only SSH, the web and replies",
        "value": {
            "name": "web-server",
            "priority": 10,
            "direction": "inbound",
            "rules": [
                {"action": "permit", "state": ["established", "related"]},
                {"action": "permit", "service": ["tcp/22", "tcp/80", "tcp/443"]},
                {"action": "deny", "source": "any"},
            ],
        },
    },
}
_CONTENT = {"schema": {"$ref": "#/components/schemas/PolicyDocument"}, "examples": _POLICIES}

POLICY_BODY: dict[str, Any] = {
    "requestBody": {"required": True, "content": {"application/json": _CONTENT, "application/yaml": _CONTENT}}
}

_NETWORK = {
    "schema": {"$ref": "#/components/schemas/NetworkDocument"},
    "example": {"addresses": ["192.0.2.7"]},
}
NETWORK_BODY: dict[str, Any] = {
    "requestBody": {"required": True, "content": {"application/json": _NETWORK, "application/yaml": _NETWORK}}
}

# Its figures only show the shape.
REPLY = {
    "policy": "ssh-scanners",
    "version": 3,
    "expires_at": "2027-01-02T12:15:00Z",
    "notes": [],
    "shadowed_by": [],
    "deployment": {
        "id": "0664a1c2b7e3f09a41c7",
        "status": "enforced",
        "policy": "ssh-scanners",
        "version": 3,
        "created_at": "2027-01-02T12:00:00Z",
        "confirm_by": None,
        "reason": None,
        "devices": [
            {
                "device": "fw-1",
                "status": "enforced",
                "error": None,
                "added": 2,
                "removed": 0,
                "shared_with": 0,
                "entries": 2,
                "capacity": None,
                "expected": None,
                "predicted_ms": {"low": 4, "median": 5, "high": 7},
                "timing_ms": {
                    "accept": 1,
                    "queued": 0,
                    "compile": 1,
                    "connect": 0,
                    "push": 1,
                    "verify": 2,
                    "total": 5,
                },
                "bytes": {"sent": 700, "received": 2000, "packets": 10},
                "cpu_percent": {"before": 3.0, "mean": None, "peak": None, "samples": 0},
                "probes": None,
                "not_measured": {
                    "cpu_percent.mean": "the change did not span a whole CPU interval of 0.1 s",
                    "probes": "the inventory has no probes for it",
                },
                "notes": [],
                "commands": None,
                "verdicts": None,
            }
        ],
    },
}
