# Analyse an ambiguous search query and rewrite it, in a fixed XML structure.
prompt:
  style: none
  system: &instructions |
    The user gives an ambiguous search query. Do not answer it. Reply in exactly this XML:
    <analysis>
    <ambiguity>what is unclear</ambiguity>
    <intent>the likeliest meaning</intent>
    </analysis>
    <rewrite>a clearer query</rewrite>
task:
  name: query_refiner
  data: query_refiner.txt # model-written, a query on each line
  rewards:
    - {function: "fastgrpo.rewards.xml:XMLReward", name: xml, args: {layout: *instructions}}
    - {function: "query_refiner.py:rewrite", weight: 0.5}
rollout: {max_tokens: 128}
