"""The Jinja template of the page."""

_STYLE = """
:root { color-scheme: light dark; --ink: #1c2330; --soft: #5b6577; --rule: #d9dee7; --paper: #fff; --panel: #f4f6f9;
  --good: #12733f; --bad: #b3261e; --warn: #8a5a00; --light: 36%; }
@media (prefers-color-scheme: dark) { :root { --ink: #e4e8ef; --soft: #9aa5b8; --rule: #353d4b; --paper: #14181f;
  --panel: #1e242e; --good: #62d394; --bad: #ff8a80; --warn: #f0c060; --light: 70%; } }
.c0 { --hue: 215; } .c1 { --hue: 150; } .c2 { --hue: 280; } .c3 { --hue: 25; } .c4 { --hue: 185; } .c5 { --hue: 335; }
.region { --own: hsl(var(--hue) 70% var(--light)); }
body { margin: 0 auto; padding: 20px 28px 40px; max-width: 1400px; background: var(--paper); color: var(--ink);
  font: 14px/1.45 system-ui, sans-serif; }
h1 { margin: 0; font-size: 22px; } h2 { margin: 24px 0 8px; font-size: 16px; } p { margin: 4px 0; }
h1, p, dd, td { overflow-wrap: anywhere; }
code, pre, svg { font: 12px ui-monospace, "DejaVu Sans Mono", Menlo, Consolas, monospace; }
pre { margin: 6px 0; padding: 10px; max-height: 420px; overflow: auto; background: var(--panel); border-radius: 6px; }
table { border-collapse: collapse; width: 100%; }
th { color: var(--soft); font-weight: 600; font-size: 12px; }
th, td { padding: 4px 14px 4px 0; border-bottom: 1px solid var(--rule); text-align: left; vertical-align: baseline; }
td.whole, td code { white-space: nowrap; }
summary { cursor: pointer; color: var(--soft); }
dl { display: grid; grid-template-columns: max-content 1fr; gap: 2px 14px; margin: 4px 0; }
dt, .soft { color: var(--soft); } dd { margin: 0; }
.good { color: var(--good); } .bad { color: var(--bad); } .warn { color: var(--warn); }
.scroll { overflow-x: auto; }
.card { margin: 10px 0; padding: 8px 14px; border: 1px solid var(--rule); border-left: 4px solid var(--own);
  border-radius: 6px; }
.card h3 { margin: 0; font-size: 14px; color: var(--own); }
svg { display: block; } svg text { fill: var(--ink); dominant-baseline: central; white-space: pre; }
svg .soft { fill: var(--soft); }
.band rect { fill: var(--panel); } .band text { fill: var(--soft); }
.band.region rect { fill: var(--own); fill-opacity: .13; stroke: var(--own); }
.band.region text { fill: var(--own); font-weight: bold; }
.fold rect { fill: none; stroke: var(--soft); stroke-dasharray: 5 4; } .fold text { font-weight: bold; }
.op rect { fill: var(--paper); stroke: var(--soft); } .op text, .pill text { text-anchor: middle; }
.op.custom rect { stroke: var(--ink); stroke-width: 2; } .op.custom text { font-weight: bold; }
.op.unfused rect { stroke: var(--bad); } .op.unfused text { fill: var(--bad); }
.op.removed rect { stroke-dasharray: 3 3; } .op.removed text { fill: var(--soft); text-decoration: line-through; }
.pill rect { fill: var(--panel); stroke: var(--rule); }
.edge { fill: none; stroke: var(--soft); stroke-width: 1.2; } marker path { fill: var(--soft); }
"""

_PICTURE = """
{% macro picture(d) %}
<div class="scroll">
<svg width="{{ d.width }}" height="{{ d.height }}" role="img" aria-label="The dataflow of the {{ d.direction }}">
<marker id="{{ d.direction }}" viewBox="0 0 8 8" refX="8" refY="4" markerWidth="6" markerHeight="6" orient="auto">
<path d="M0,0 L8,4 L0,8 z"/></marker>
{% for box in d.folds %}
<g class="fold"><rect x="{{ 2 + 5 * box.level }}" y="{{ box.top }}" width="{{ d.width - 4 - 10 * box.level }}"
 height="{{ box.bottom - box.top }}" rx="8"/>
<text x="{{ 14 + 5 * box.level }}" y="{{ box.top + 14 }}">{{ box.label }}</text></g>
{% endfor %}
{% for box in d.bands %}
<g class="band{% if box.level is not none %} region c{{ box.level }}{% endif %}">
<rect x="{{ d.node_x - 12 }}" y="{{ box.top }}" width="{{ d.text_x - d.node_x }}" height="{{ box.bottom - box.top }}"
 rx="8"/><text x="{{ d.place_x }}" y="{{ box.top + 18 }}">{{ box.label }}</text></g>
{% endfor %}
{% for edge in d.edges %}
<path class="edge" d="{{ edge }}" marker-end="url(#{{ d.direction }})"/>
{% endfor %}
{% for node in d.nodes %}
{% set op = node.twins[0] %}
{% set calls = report.calls | selectattr("op_id", "eq", op.id) | list %}
{% for pill in node.pills %}
{% set width = (pill | length) * drawing.CHAR + 18 %}
{% set shift = loop.index0 - (loop.length - 1) / 2 %}
{% set y = node.y + shift * (drawing.PILL_HEIGHT + 3) %}
{% set x = d.node_x - 44 %}
<g class="pill"><rect x="{{ x - width }}" y="{{ y - drawing.PILL_HEIGHT / 2 }}" width="{{ width }}"
 height="{{ drawing.PILL_HEIGHT }}" rx="10"/><text x="{{ x - width / 2 }}" y="{{ y }}">{{ pill }}</text></g>
{% set end = node.y + shift * 20 / loop.length %}
<path class="edge" d="M{{ x }},{{ y }} C{{ x + 20 }},{{ y }} {{ x + 20 }},{{ end }} {{ d.node_x }},{{ end }}"
 marker-end="url(#{{ d.direction }})"/>
{% endfor %}
<g class="op{{ ' custom' if calls }}{{ ' removed' if op.removed }}
{{- ' unfused' if calls | rejectattr('fused') | list and not op.removed }}">
<title>{{ op.label }} → {{ op.results | join(", ") or "nothing" }}
{{ op.source or "" }}
{{ op.code or "" }}</title>
<rect x="{{ d.node_x }}" y="{{ node.y - drawing.NODE_HEIGHT / 2 }}" width="{{ d.node_width }}"
 height="{{ drawing.NODE_HEIGHT }}" rx="5"/>
<text x="{{ d.node_x + d.node_width / 2 }}" y="{{ node.y }}">{{ drawing.clipped(op.label, 40) }}</text></g>
<text x="{{ d.text_x }}" y="{{ node.y - 7 }}">{{ node.code }}</text>
<text class="soft" x="{{ d.text_x }}" y="{{ node.y + (8 if node.code else 0) }}">{{ node.where }}</text>
{% endfor %}
</svg></div>
{% endmacro %}
"""

_REGION = """
{% macro values(list) %}
{% for value in list %}<code>{{ value.name }}</code> <span class="soft">{{ value.type }}</span>
{{- ", " if not loop.last }}{% else %}nothing{% endfor %}
{% endmacro %}
{% macro card(group) %}
{% set region = group[0] %}
<div class="card region c{{ colours[region.name] }}"><h3>{{ region.name }}{{ wording.times(group) }}</h3><dl>
{% if group[1:] %}<dt>also</dt><dd>{{ wording.listed(group[1:] | map(attribute="name") | list, 6) }}</dd>
{% endif %}
<dt>holds</dt><dd>{% for id in region.op_ids %}<code>{{ report.ops[id].label }}</code>{{ ", " if not loop.last }}
{%- else %}only lines that Thunder added{% endfor %}</dd>
<dt>takes</dt><dd>{{ values(region.inputs) }}</dd>
<dt>gives</dt><dd>{{ values(region.outputs) }}</dd>
{% if region.failure %}<dt>ran unfused</dt><dd class="bad">{{ region.failure }}</dd>
{% else %}<dt>saves</dt><dd>{{ wording.size(region.bytes_saved) }} of memory traffic, if it is one kernel</dd>
{% endif %}
<dt>ended by</dt><dd>{{ region.ended_by }}</dd>
{% if region.kernels is not none %}<dt>kernels</dt><dd>{{ region.kernel_count }}</dd>{% endif %}
{% if region.choice %}<dt>tuning chose</dt><dd>{{ region.choice }}</dd>{% endif %}
</dl>
<details><summary>Thunder's lines</summary><p><code>{{ region.ops | join(", ") }}</code></p></details>
<details><summary>FusionDefinition</summary><pre>{{ region.definition or "" }}</pre></details>
{% for source in region.kernels or () %}
<details><summary>CUDA source of kernel {{ loop.index }}</summary><pre>{{ source }}</pre></details>
{% endfor %}
</div>
{% endmacro %}
"""

_BODY = """
<h1>{{ report.name }}</h1>
<p><b>{{ wording.headline(report) }}.</b> {{ wording.counted(report.ops | length, "op") }} in
{{ wording.counted(report.regions | length, "forward region") }}
{%- if report.backward_regions %} and {{ report.backward_regions | length }} backward{% endif %}
{%- if kernels is not none %}, which ran as {{ wording.counted(kernels, "kernel") }}{% endif %}.
Fusing saves up to {{ wording.size(saved) }} of memory traffic.</p>
{% for note in wording.remarks(report) %}<p class="warn">{{ note }}</p>{% endfor %}
{% if report.calls %}
<h2>Custom ops</h2>
<table><tr><th>op</th><th>outcome</th>{% if trains %}<th>backward</th>{% endif %}<th>module</th><th>source</th></tr>
{% for group in folded.calls %}
{% set call = group[0] %}
<tr><td class="whole"><code>{{ call.full_name }}</code>{{ wording.times(group) }}</td>
<td><span class="{{ 'good' if call.fused else 'bad' }}">{{ wording.outcome(group) }}</span>
{% if call.remedy %}<br>{{ call.remedy }}{% endif %}</td>
{% if trains %}<td>{{ wording.backward_of(call) }}</td>{% endif %}
<td><code>{{ folding.joined(group | map(attribute="module")) }}</code></td>
<td class="soft whole" title="{{ call.source or '' }}">{{ wording.short_source(call.source) }}</td></tr>
{% endfor %}
</table>
{% endif %}
{% for d in drawings %}
{% if d.direction == "forward" %}<h2>Dataflow</h2>{{ picture(d) }}
{% else %}<details><summary>The backward</summary>{{ picture(d) }}</details>{% endif %}
{% endfor %}
{% if report.inputs %}
<h2>Inputs</h2>
<table><tr><th>name</th><th>kind</th><th>type</th><th>goes to</th>{% if trains %}<th>backward</th>{% endif %}</tr>
{% for group in folded.inputs %}
{% set given = group[0] %}
<tr class="{{ 'warn' if given.used is false }}"><td><code>{{ wording.input_name(group) }}</code></td>
<td class="whole">{{ given.kind }}</td><td class="{{ 'whole' if given.kind != 'constant' }}">{{ given.type }}</td>
<td>{{ wording.fate(given, report, 1 if given.readers[4:] else 4) }}</td>
{% if trains %}<td>{{ wording.listed(given.backward, 6) }}</td>{% endif %}</tr>
{% endfor %}
</table>
{% endif %}
{% for title, groups in (("Forward", folded.regions), ("Backward", folded.backward_regions)) if groups %}
<h2>{{ title }} regions</h2>
{% for group in groups %}{{ card(group) }}{% endfor %}
{% endfor %}
<h2>Ops</h2>
<table><tr><th>op</th><th>result</th><th>module</th><th>source</th><th>forward</th>
{%- if trains %}<th>backward</th>{% endif %}</tr>
{% for twins in folding.rows(folded.items) %}
{% set op = twins[0] %}
<tr><td class="whole"><code>{{ op.label }}</code>{{ wording.times(twins) }}</td><td>{{ op.results | join(", ") }}</td>
<td><code>{{ folding.joined(twins | map(attribute="module")) }}</code></td>
<td class="soft whole" title="{{ op.source or '' }}">{{ wording.short_source(op.source) }}</td>
<td class="{{ 'warn' if op.removed }}">{{ wording.places(twins, "forward", region_names) }}</td>
{% if trains %}<td>{{ wording.places(twins, "backward", region_names) }}</td>{% endif %}</tr>
{% endfor %}
</table>
{% if report.added %}<p class="soft">Thunder added {{ wording.added(report) }}.</p>{% endif %}
"""

PAGE = f"""<!DOCTYPE html>
{_PICTURE}{_REGION}
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>{{{{ report.name }}}}: what fused</title><style>{_STYLE}</style></head>
<body>{_BODY}</body></html>
"""
