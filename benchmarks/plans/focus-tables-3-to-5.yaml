# FOCUS-SFOD's Tables 3, 4 and 5.
# The published figures use OV-SAM masks. For those, add --set prior=DIRECTORY; the recipes use Grounded SAM's.
needs: voc, clipart, flir and coco
cost: About 15 GPU days for 18 runs, with one epoch on COCO.
shared:
  irg: &irg {arch: frcnn-r50-c4, train: {short_side: 600}, settings: {protocol: voc07}, seeds: [0, 1, 2], baseline: irg, by_class: true}
  both: &both {<<: *irg, methods: [irg, focus]}
studies:
  - {<<: *both, name: irg-clipart, recipe: voc-to-clipart, published: {irg: 32.8, focus: 35.1}}
  - {<<: *both, name: irg-infrared, recipe: flir-visible-to-infrared, published: {irg: 56.7, focus: 58.5}}
  - {<<: *both, name: irg-coco, recipe: flir-to-coco, published: {irg: 19.4, focus: 20.9}}
