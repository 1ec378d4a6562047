# Turns the CSV of `tutti bench` into lines for benches/figures. It takes a `label`, and the `column` to compare with.
function size(bytes) { return bytes < 1024 ? bytes " B" : bytes < 1048576 ? bytes / 1024 " KiB" : bytes / 1048576 " MiB" }
NR == 1 { for (i = 1; i <= NF; i++) at[$i] = i; gsub(",", ";", label); next }
{ print label "," size($at["bytes"]) "," $at[column == "launch_us" ? "host_us" : "time_us"] "," (column ? $at[column] : "") }
