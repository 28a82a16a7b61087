# Analyse an ambiguous search query and rewrite it, in a fixed XML structure.
prompt:
  style: none
  # The smallest models write no tags unless the example stands just before the query.
  role: user
  system: &instructions |
    Analyse the ambiguous search query and rewrite it, in XML.

    Query: impala lifespan
    XML:
    <analysis>
    <ambiguity>an animal or a car model</ambiguity>
    <intent>probably the animal</intent>
    </analysis>
    <rewrite>lifespan of the wild impala antelope</rewrite>

    Write the same XML for this query:
task:
  name: query_refiner
  data: query_refiner.txt # model-written, a query on each line
  rewards:
    - {function: "fastgrpo.rewards.xml:XMLReward", name: xml, args: {layout: *instructions}}
    - {function: "query_refiner.py:rewrite", weight: 0.5}
rollout: {max_tokens: 128}
