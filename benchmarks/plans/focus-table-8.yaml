# FOCUS-SFOD's Table 8: one loss weight varied at a time. The paper and the recipe both use Grounded SAM.
needs: cityscapes and foggy_cityscapes
cost: About 8 GPU days for 25 runs.
shared:
  irg: &irg {arch: frcnn-r50-c4, train: {short_side: 600}, settings: {protocol: voc07}, seeds: [0, 1, 2], baseline: irg, by_class: true}
methods:
  w_fg=1: {method: focus, loss_weights: {w_fg: 1}}
  w_fg=3: {method: focus, loss_weights: {w_fg: 3}}
  w_fg=4: {method: focus, loss_weights: {w_fg: 4}}
  w_bg=2: {method: focus, loss_weights: {w_bg: 2}}
  w_bg=3: {method: focus, loss_weights: {w_bg: 3}}
  w_bg=4: {method: focus, loss_weights: {w_bg: 4}}
  m=200: {method: focus, loss_weights: {m: 200}}
  m=500: {method: focus, loss_weights: {m: 500}}
  m=1000: {method: focus, loss_weights: {m: 1000}}
  alpha=0.1: {method: focus, loss_weights: {alpha: 0.1}}
  alpha=1: {method: focus, loss_weights: {alpha: 1}}
  alpha=2: {method: focus, loss_weights: {alpha: 2}}
  beta=0.5: {method: focus, loss_weights: {beta: 0.5}}
  beta=1: {method: focus, loss_weights: {beta: 1}}
  beta=2: {method: focus, loss_weights: {beta: 2}}
  gamma=0.05: {method: focus, loss_weights: {gamma: 0.05}}
  gamma=0.1: {method: focus, loss_weights: {gamma: 0.1}}
  gamma=0.5: {method: focus, loss_weights: {gamma: 0.5}}
  l1_weight=1: {method: focus, loss_weights: {l1_weight: 1}}
  l1_weight=3: {method: focus, loss_weights: {l1_weight: 3}}
  l1_weight=4: {method: focus, loss_weights: {l1_weight: 4}}
  dice_weight=1: {method: focus, loss_weights: {dice_weight: 1}}
  dice_weight=2: {method: focus, loss_weights: {dice_weight: 2}}
  dice_weight=3: {method: focus, loss_weights: {dice_weight: 3}}
studies:
  - <<: *irg
    name: irg-foggy
    recipe: cityscapes-to-foggy
    seeds: [0]
    by_class: false
    methods: [focus, w_fg=1, w_fg=3, w_fg=4, w_bg=2, w_bg=3, w_bg=4, m=200, m=500, m=1000, alpha=0.1, alpha=1,
      alpha=2, beta=0.5, beta=1, beta=2, gamma=0.05, gamma=0.1, gamma=0.5, l1_weight=1, l1_weight=3, l1_weight=4,
      dice_weight=1, dice_weight=2, dice_weight=3]
    published: {focus: 38.4, w_fg=1: 37.8, w_fg=3: 38.2, w_fg=4: 38.2, w_bg=2: 37.7, w_bg=3: 37.3, w_bg=4: 36.8,
      m=200: 37.1, m=500: 37.3, m=1000: 38.3, alpha=0.1: 37.4, alpha=1: 37.5, alpha=2: 37.8, beta=0.5: 38.0,
      beta=1: 37.6, beta=2: 37.0, gamma=0.05: 38.1, gamma=0.1: 37.6, gamma=0.5: 37.5, l1_weight=1: 37.7,
      l1_weight=3: 38.1, l1_weight=4: 37.8, dice_weight=1: 37.5, dice_weight=2: 37.7, dice_weight=3: 37.9}
