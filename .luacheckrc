-- Each kind of Lua file has the globals of the program that runs it.
std = "ngx_lua"
max_line_length = 120
exclude_files = { "build", "target", "t/servroot*" }

files["lua/redis"] = {
    std = "lua51",
    read_globals = { "ARGV", "KEYS", "bit", "cjson", "cmsgpack", "redis", "struct" },
}

files["benches/compare/recipe_bucket.lua"] = files["lua/redis"]

files["benches/compare/keys.lua"] = {
    std = "luajit",
    globals = { "done", "init", "request", "response" },
}

files["nginx/examples/traffic.lua"] = {
    std = "luajit",
    globals = { "delay", "request" },
    read_globals = { "wrk" },
}

files["benches/soak/load.lua"] = {
    std = "luajit",
    globals = { "delay", "done", "init", "request", "response", "setup" },
    read_globals = { "wrk" },
}
