name: level-1
description: "Security level 1: nothing is filtered"
targets: [lab]
rules:
  - {action: permit, source: any}
